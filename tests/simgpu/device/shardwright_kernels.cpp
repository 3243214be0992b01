// The kernels that shardwright launches itself, with their arithmetic compiled for the host from the same
// headers.
#include <vector>

#include "ops/fused/logit_rows.h"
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

using shardwright::fused::LogitRows;

template <class T>
void workOnLogits(LogitRows work, cudaStream_t stream) {
  const bool backward = work.factors != nullptr;
  const auto rows = static_cast<size_t>(work.rows), column = rows * sizeof(float);
  std::vector<Access> accesses{{work.outputs, rows * work.words * sizeof(T), backward},
                               {work.target, rows * sizeof(int64_t), false},
                               {work.total, column, !backward},
                               {backward ? work.factors : work.picked, column, !backward}};
  if (backward) accesses.push_back({work.picks, column, false});
  launch(stream, "shardwright's logit kernel", accesses);
  count("kernel.shardwright_logits");
  addNode(stream, [=](cudaStream_t on) { workOnLogits<T>(work, on); });
  for (int64_t r = 0; r < work.rows; ++r) {
    const auto ofRow = [r]<class Number>(Number* all) -> Number& {
      return static_cast<Number*>(hostAddress(all))[r];
    };
    const std::span row(static_cast<T*>(hostAddress(work.outputs)) + r * work.words, work.words);
    const int64_t target = ofRow(work.target);
    if (backward) {
      const float total = ofRow(work.total), factor = ofRow(work.factors), pick = ofRow(work.picks);
      for (int64_t k = 0; k < work.words; ++k)
        row[k] =
            static_cast<T>(work.slopeOf(static_cast<float>(row[k]), total, factor, k == target ? pick : 0));
      continue;
    }
    float greatest = -INFINITY;
    for (const T output : row) greatest = std::fmax(greatest, work.logitOf(static_cast<float>(output)));
    const float level = LogitRows::levelFor(greatest);
    double sum = 0;
    for (const T output : row) sum += std::exp(work.logitOf(static_cast<float>(output)) - level);
    ofRow(work.total) = static_cast<float>(std::log(sum)) + level;
    ofRow(work.picked) = target < 0 ? 0 : work.logitOf(static_cast<float>(row[target]));
  }
}

void playLogits(const std::string& name, void** arguments, cudaStream_t stream) {
  const auto has = [&](const char* type) { return name.find(type) != std::string::npos; };
  const auto work = has("bfloat16") ? workOnLogits<BFloat16>
                    : has("__half") ? workOnLogits<Half>
                                    : workOnLogits<float>;
  work(*static_cast<LogitRows*>(arguments[0]), stream);
}

const bool logitsDefined =
    defineKernel("11totalLogits", playLogits) && defineKernel("11slopeLogits", playLogits);

}  // namespace
}  // namespace simgpu
