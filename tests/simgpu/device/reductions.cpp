#include <algorithm>

#include "tests/simgpu/device/collectives.h"
#include "tests/simgpu/device/numbers.h"

namespace simgpu {
namespace {

/// Calls `action` with a value of the type that is stored, and one of the type that is computed in.
template <class Action>
void withType(ncclDataType_t type, const Action& action) {
  switch (type) {
    case ncclInt8:
      return action(int8_t{}, int8_t{});
    case ncclUint8:
      return action(uint8_t{}, uint8_t{});
    case ncclInt32:
      return action(int32_t{}, int32_t{});
    case ncclUint32:
      return action(uint32_t{}, uint32_t{});
    case ncclInt64:
      return action(int64_t{}, int64_t{});
    case ncclUint64:
      return action(uint64_t{}, uint64_t{});
    case ncclFloat16:
      return action(Half{}, float{});
    case ncclBfloat16:
      return action(BFloat16{}, float{});
    case ncclFloat32:
      return action(float{}, float{});
    case ncclFloat64:
      return action(double{}, double{});
    default:
      throw Error(cudaErrorNotSupported, "reductions of 8-bit floats are not simulated");
  }
}

template <class Change>
void changeEach(void* values, size_t count, ncclDataType_t type, const Change& change) {
  withType(type, [&]<class Stored, class Wide>(Stored, Wide) {
    auto* const data = static_cast<Stored*>(values);
    for (size_t k = 0; k < count; ++k) data[k] = Stored(Wide(change(Wide(data[k]))));
  });
}

}  // namespace

bool isInteger(ncclDataType_t type) { return type <= ncclUint64; }

void reduceInto(void* total, const void* part, const Signature& call) {
  withType(call.type, [&]<class Stored, class Wide>(Stored, Wide) {
    auto* const into = static_cast<Stored*>(total);
    const auto* const from = static_cast<const Stored*>(part);
    const auto fold = [&, count = call.count](auto combine) {
      for (size_t k = 0; k < count; ++k) into[k] = Stored(Wide(combine(Wide(into[k]), Wide(from[k]))));
    };
    switch (call.op) {
      case ncclProd:
        return fold(std::multiplies());
      // As fmax and fmin do, these pass over a NaN.
      case ncclMax:
        return fold([](Wide a, Wide b) { return a != a ? b : std::max(a, b); });
      case ncclMin:
        return fold([](Wide a, Wide b) { return a != a ? b : std::min(a, b); });
      default:
        return fold(std::plus());
    }
  });
}

void multiply(void* values, size_t count, ncclDataType_t type, double factor) {
  changeEach(values, count, type, [&]<class Wide>(Wide value) { return value * Wide(factor); });
}

void divide(void* values, size_t count, ncclDataType_t type, int divisor) {
  changeEach(values, count, type, [&]<class Wide>(Wide value) { return value / Wide(divisor); });
}

}  // namespace simgpu
