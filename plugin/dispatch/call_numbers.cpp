#include "plugin/dispatch/call_numbers.h"

#include <bit>
#include <map>
#include <span>

#include "plugin/comm/agree.h"
#include "plugin/comm/subject.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/operators.h"

namespace shardwright {
namespace {

// On an accelerator a number may come from .item() on a replica, and those agree only up to rounding.
constexpr double kMostLogDifference = 0.02;

struct Numbers {
  uint64_t count = 0, exact = 0;
  double logSum = 0;

  void add(const at::Scalar& number, bool mayRound) {
    const double real = number.toComplexDouble().real();
    const bool rounds = mayRound && !number.isIntegral(true) && std::isnormal(real);
    ++count;
    exact += mixed(1, std::bit_cast<uint64_t>(rounds ? std::copysign(1.0, real) : real));
    if (rounds) logSum += std::log(std::abs(real));
  }
};

// By operator. Those on replicas alone are kept apart, since one rank may run more of them, to log a metric.
using ByOperator = std::map<std::pair<bool, std::string_view>, Numbers>;
thread_local std::map<const Mesh*, ByOperator> noted;

// Ranks that have run other operators cannot be compared.
bool differ(const Numbers& own, const Mesh& mesh) {
  const Shape report{static_cast<int64_t>(own.count), static_cast<int64_t>(own.exact),
                     std::bit_cast<int64_t>(own.logSum)};
  const std::vector<Shape> reports = fromAllRanks(report, mesh);
  const Shape& first = reports[0];
  const auto isUnlike = [&](const Shape& other) {
    return other[1] != first[1] ||
           std::abs(std::bit_cast<double>(other[2]) - std::bit_cast<double>(first[2])) > kMostLogDifference;
  };
  return std::ranges::all_of(reports, [&](const Shape& other) { return other[0] == first[0]; }) &&
         std::ranges::any_of(reports, isUnlike);
}

void finishNumbers(const std::string& name, bool compare) {
  const Mesh& mesh = Mesh::named(name);
  const ByOperator all = std::exchange(noted[&mesh], {});
  if (!compare || isVirtual(mesh)) return;
  const traffic::Cause cause("shardwright::call");
  const traffic::Diversion unlogged;
  for (const bool whole : {false, true}) {
    Numbers total;
    for (const auto& [key, own] : all) {
      if (key.first != whole) continue;
      total.count += mixed(std::hash<std::string_view>()(key.second), own.count);
      total.exact += own.exact;
      total.logSum += own.logSum;
    }
    if (!differ(total, mesh)) continue;
    const auto found = std::ranges::find_if(
        all, [&](const auto& entry) { return entry.first.first == whole && differ(entry.second, mesh); });
    if (found != all.end())
      refuse("a number that ", found->first.second,
             " took in the model's call differs between ranks. The ranks compute one result together, so "
             "give them all the same attributes and settings.");
  }
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative("finish_numbers(str mesh, bool compare) -> ()"), finishNumbers);
}

}  // namespace

void noteNumbers(const Invocation& invocation) {
  const bool mayRound = invocation.mesh->axes[0].device != "cpu";
  const auto add = [&](const at::Scalar& number) {
    noted[invocation.mesh][{invocation.whole, invocation.traits.name}].add(number, mayRound);
  };
  for (const IValue& argument : std::span(invocation.stack).subspan(invocation.first)) {
    for (const IValue& value : argument.isList() ? argument.toListRef() : at::ArrayRef<IValue>(argument))
      if (value.isInt() || value.isDouble() || value.isBool()) add(value.toScalar());
  }
  for (const auto& slot : invocation.slots)
    if (slot.tensor.unsafeGetTensorImpl()->is_wrapped_number()) add(slot.tensor.item());
}

}  // namespace shardwright
