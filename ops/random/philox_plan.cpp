#include "ops/random/philox_plan.h"

#include <ATen/ops/empty_strided.h>

#include <bit>
#include <numeric>

namespace shardwright::philox {
namespace {

constexpr size_t kMaxBlocks = 64;

// `count` ranges of one length, each `period` after the one before.
struct Comb {
  int64_t begin, length, count, period;
};

std::vector<Comb> combsOf(const IndexSet& set) {
  std::vector<Comb> combs;
  for (const Range& range : set.ranges()) {
    if (!combs.empty() && combs.back().length == range.size()) {
      Comb& comb = combs.back();
      if (comb.count == 1) comb.period = range.begin - comb.begin;
      if (range.begin == comb.begin + comb.count * comb.period) {
        ++comb.count;
        continue;
      }
    }
    combs.push_back({range.begin, range.size(), 1, 0});
  }
  return combs;
}

bool addOuterDim(Block& block, int64_t size, int64_t stride, int64_t step) {
  if (size == 1) return true;
  int d = block.dims - 1;
  if (stride == block.sizes[d] * block.strides[d] && step == block.sizes[d] * block.steps[d]) {
    block.sizes[d] *= size;
    return true;
  }
  if (block.sizes[d] > 1) ++d;
  if (d == Block::kMaxDims) return false;
  block.dims = d + 1;
  block.sizes[d] = size;
  block.strides[d] = stride;
  block.steps[d] = step;
  return true;
}

bool cutIntoBlocks(DrawPlan& plan, const Box& box, at::IntArrayRef steps) {
  plan.blocks = {Block{}};
  for (auto d = plan.order.rbegin(); d != plan.order.rend(); ++d) {
    const std::vector<Comb> combs = combsOf(box[*d]);
    if (combs.size() * plan.blocks.size() > kMaxBlocks) return false;
    const std::vector<Block> inner = std::exchange(plan.blocks, {});
    const int64_t stride = plan.strides[*d], step = steps[*d];
    int64_t done = 0;
    for (const Comb& comb : combs) {
      for (Block block : inner) {
        block.start += done * stride;
        block.position += comb.begin * step;
        if (!addOuterDim(block, comb.length, stride, step) ||
            !addOuterDim(block, comb.count, comb.length * stride, comb.period * step))
          return false;
        plan.blocks.push_back(block);
      }
      done += comb.count * comb.length;
    }
  }
  return true;
}

at::DimVector stridesInOrder(at::IntArrayRef sizes, at::IntArrayRef order) {
  at::DimVector strides(sizes.size());
  int64_t stride = 1;
  for (auto d = order.rbegin(); d != order.rend(); ++d)
    strides[*d] = std::exchange(stride, stride * std::max<int64_t>(sizes[*d], 1));
  return strides;
}

// Each rounding is one that PyTorch makes: a uniform range, for one, is taken in the tensor's dtype.
void setNumbers(Launch& launch, const Request& request, at::ScalarType dtype) {
  const auto rounded = [&](float x) -> float {
    if (dtype == at::kHalf) return at::Half(x);
    return dtype == at::kBFloat16 ? static_cast<float>(at::BFloat16(x)) : x;
  };
  const auto first = static_cast<float>(request.first), second = static_cast<float>(request.second);
  switch (request.op) {
    case Op::Uniform:
      launch.shift = rounded(first);
      launch.limit = rounded(second);
      launch.scale = rounded(launch.limit - launch.shift);
      break;
    case Op::Normal:
      launch.shift = first;
      launch.scale = second;
      break;
    case Op::Bernoulli:
      launch.limit = first;
      break;
    case Op::Dropout:
      launch.limit = static_cast<float>(1 - request.first);
      launch.scale = static_cast<float>(1.0 / launch.limit);
  }
}

int64_t wordsFor(int64_t elements, uint32_t threads) { return 4 * ceilDiv(elements, int64_t{4} * threads); }

// Past 32-bit offsets in bytes, PyTorch halves a tensor until each part fits, and draws the parts in order.
void addSegments(DrawPlan& plan, Range positions, int64_t most, uint32_t threads) {
  if (positions.size() > most) {
    const int64_t middle = positions.begin + positions.size() / 2;
    addSegments(plan, {positions.begin, middle}, most, threads);
    return addSegments(plan, {middle, positions.end}, most, threads);
  }
  plan.segments.push_back({positions, plan.advance});
  plan.advance += wordsFor(positions.size(), threads);
}

}  // namespace

std::optional<DrawPlan> planOf(const Request& request, uint32_t threads) {
  const at::ScalarType dtype = request.options.dtype().toScalarType();
  if (dtype != at::kFloat && dtype != at::kHalf && dtype != at::kBFloat16) return std::nullopt;
  const auto bytes = static_cast<int64_t>(c10::elementSize(dtype));
  const bool drops = request.op == Op::Dropout;
  DrawPlan plan;
  plan.numel = c10::multiply_integers(request.sizes);
  if (threads == 0 || plan.numel == 0 || plan.numel >= UINT32_MAX) return std::nullopt;
  if (drops && (request.first < 0 || request.first >= 1)) return std::nullopt;
  // Dropout has a kernel of its own, for any size. The others reserve for the whole even if they then cut it
  // up.
  const int64_t most = drops ? plan.numel : (INT32_MAX - 1) / bytes + 1;
  if (plan.numel > most) plan.advance = wordsFor(plan.numel, threads);
  addSegments(plan, {0, plan.numel}, most, threads);

  // Dropout loads the widest vector, up to 16 bytes, that is aligned and leaves no remainder.
  const uint64_t widths = drops ? plan.numel | request.storageOffset | 16 / bytes : 1;
  plan.launch.op = request.op;
  plan.launch.grid = {threads, static_cast<uint32_t>(std::countr_zero(widths))};
  setNumbers(plan.launch, request, dtype);

  at::DimVector rowMajor(request.sizes.size());
  std::iota(rowMajor.begin(), rowMajor.end(), 0);
  plan.order = rowMajor;
  std::ranges::stable_sort(plan.order, std::greater(), [&](int64_t d) { return request.strides[d]; });
  for (const IndexSet& set : request.box) plan.sizes.push_back(set.size());
  plan.strides = stridesInOrder(plan.sizes, plan.order);
  // Only dropout without vectors counts elements by their indices rather than by their addresses.
  const bool byIndex = drops && plan.launch.grid.widthLog == 0;
  if (!cutIntoBlocks(plan, request.box, stridesInOrder(request.sizes, byIndex ? rowMajor : plan.order)))
    return std::nullopt;
  return plan;
}

Pieces carryOut(const DrawPlan& plan, const Request& request, Engine& engine, uint64_t seed,
                uint64_t offset) {
  Pieces pieces{at::empty_strided(plan.sizes, plan.strides, request.options)};
  Launch launch = plan.launch;
  launch.seed = seed;
  launch.values = pieces[0].mutable_data_ptr();
  at::Tensor input;
  if (request.op == Op::Dropout) {
    input = request.input.resolve_neg().permute(plan.order).contiguous();
    pieces.push_back(at::empty_strided(plan.sizes, plan.strides, request.options.dtype(at::kBool)));
    launch.input = input.const_data_ptr();
    launch.mask = pieces[1].mutable_data_ptr<bool>();
  }
  for (const Block& block : plan.blocks) {
    launch.block = block;
    int64_t last = block.position;
    for (int d = 0; d < block.dims; ++d) last += int64_t{block.sizes[d] - 1} * block.steps[d];
    for (const auto& [positions, before] : plan.segments) {
      if (positions.end <= block.position || positions.begin > last) continue;
      launch.begin = positions.begin;
      launch.count = positions.size();
      launch.offset = offset + before;
      engine.run(launch, pieces[0].scalar_type(), pieces[0].device());
    }
  }
  return pieces;
}

}  // namespace shardwright::philox
