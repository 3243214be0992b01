// The one kernel that shardwright launches itself, compiled for the host from the same header.
#include <vector>

#include "ops/random/philox_map.h"
#include "tests/simgpu/device/api.h"
#include "tests/simgpu/device/numbers.h"

namespace simgpu {
namespace {

namespace philox = shardwright::philox;

template <class T>
void drawItems(philox::Launch work, uint32_t items, cudaStream_t stream) {
  size_t span = 1;
  for (int d = 0; d < work.block.dims; ++d) span += size_t{work.block.sizes[d] - 1} * work.block.strides[d];
  const size_t start = work.block.start;
  std::vector<Access> accesses{{static_cast<T*>(work.values) + start, span * sizeof(T), true}};
  if (work.op == philox::Op::Dropout) {
    accesses.push_back({static_cast<const T*>(work.input) + start, span * sizeof(T), false});
    accesses.push_back({work.mask + start, span, true});
  }
  launch(stream, "shardwright's Philox kernel", accesses);
  count("kernel.shardwright_philox");
  addNode(stream, [=](cudaStream_t on) { drawItems<T>(work, items, on); });
  work.values = hostAddress(work.values);
  work.input = hostAddress(work.input);
  work.mask = static_cast<bool*>(hostAddress(work.mask));
  for (uint32_t index = 0; index < items; ++index) philox::drawItem<T>(work, index);
}

const bool defined =
    defineKernel("9drawItems", [](const std::string& name, void** arguments, cudaStream_t stream) {
      const auto has = [&](const char* type) { return name.find(type) != std::string::npos; };
      const auto draw = has("bfloat16") ? drawItems<BFloat16>
                        : has("__half") ? drawItems<Half>
                                        : drawItems<float>;
      draw(*static_cast<philox::Launch*>(arguments[0]), *static_cast<uint32_t*>(arguments[1]), stream);
    });

}  // namespace
}  // namespace simgpu
