// Which Philox word PyTorch's CUDA kernels spend on each element, and what they make of it. Host and device
// share this file, so it includes neither torch nor CUDA.
#pragma once

#include <cmath>
#include <cstdint>

#include "ops/cuda/elements.h"

namespace shardwright::philox {

enum class Op : uint8_t { Uniform, Normal, Bernoulli, Dropout };

/// The launch that one device would make. A smaller one, for a tensor with fewer elements than `threads`,
/// gives each element to the same thread.
struct Grid {
  uint32_t threads = 0;
  /// A thread takes 2^widthLog adjacent elements in each round. If that is one, it takes four that lie
  /// `threads` apart.
  uint32_t widthLog = 0;
};

/// Word `lane` of the four that `thread` gets from its `call`th use of Philox.
struct Source {
  uint32_t thread, call, lane;
};

SHARDWRIGHT_ON_BOTH Source sourceOf(Grid grid, uint32_t position) {
  const uint32_t group = position >> grid.widthLog, within = position - (group << grid.widthLog);
  const uint32_t turn = group / grid.threads, thread = group - turn * grid.threads;
  if (grid.widthLog == 0) return {thread, turn / 4, turn % 4};
  // A width of two throws half of each call away, and a width of eight makes two calls.
  return {thread, (grid.widthLog == 3 ? 2 * turn : turn) + within / 4, within % 4};
}

/// A strided part of a piece, innermost dim first. `start` and `strides` count elements of the piece's
/// memory; `position` and `steps` count elements of the whole, in the order in which one device draws them.
struct Block {
  static constexpr int kMaxDims = 8;
  int dims = 1;
  uint32_t start = 0, position = 0;
  uint32_t sizes[kMaxDims] = {1}, strides[kMaxDims] = {}, steps[kMaxDims] = {};
};

/// One thread's work: up to kLength neighbours along the innermost dim, which often share a call of Philox.
struct Item {
  static constexpr uint32_t kLength = 4;
  uint32_t start, position, length;
};

SHARDWRIGHT_ON_BOTH uint32_t itemsPerRow(const Block& block) {
  return (block.sizes[0] + Item::kLength - 1) / Item::kLength;
}

inline uint32_t itemsOf(const Block& block) {
  uint32_t items = itemsPerRow(block);
  for (int d = 1; d < block.dims; ++d) items *= block.sizes[d];
  return items;
}

SHARDWRIGHT_ON_BOTH Item itemAt(const Block& block, uint32_t index) {
  const uint32_t column = index % itemsPerRow(block) * Item::kLength, left = block.sizes[0] - column;
  Item item{block.start + column * block.strides[0], block.position + column * block.steps[0],
            left < Item::kLength ? left : Item::kLength};
  index /= itemsPerRow(block);
  for (int d = 1; d < block.dims; ++d) {
    item.start += index % block.sizes[d] * block.strides[d];
    item.position += index % block.sizes[d] * block.steps[d];
    index /= block.sizes[d];
  }
  return item;
}

struct Words {
  uint32_t a, b, c, d;
};

/// Philox 4x32-10, with the counter laid out as cuRAND's is.
SHARDWRIGHT_ON_BOTH Words wordsOf(uint64_t seed, uint32_t thread, uint64_t call) {
  Words w{static_cast<uint32_t>(call), static_cast<uint32_t>(call >> 32), thread, 0};
  auto low = static_cast<uint32_t>(seed), high = static_cast<uint32_t>(seed >> 32);
  for (int round = 0; round < 10; ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
    const uint64_t p = uint64_t{0xD2511F53} * w.a, q = uint64_t{0xCD9E8D57} * w.c;
    w = {static_cast<uint32_t>(q >> 32) ^ w.b ^ low, static_cast<uint32_t>(q),
         static_cast<uint32_t>(p >> 32) ^ w.d ^ high, static_cast<uint32_t>(p)};
  }
  return w;
}

/// In (0, span]. Here and below, fmaf stands where nvcc fuses PyTorch's product and sum.
SHARDWRIGHT_ON_BOTH float fractionOf(uint32_t word, float span = 1) {
  return fmaf(static_cast<float>(word), span * 0x1p-32F, span * 0x1p-33F);
}

/// One half of a Box-Muller pair. Only the device's fast sine and cosine give cuRAND's bits.
SHARDWRIGHT_ON_BOTH float gaussianOf(uint32_t first, uint32_t second, bool cosine) {
  const float radius = sqrtf(-2 * logf(fractionOf(first))), angle = fractionOf(second, 6.2831855F);
#ifdef __CUDA_ARCH__
  return (cosine ? __cosf(angle) : __sinf(angle)) * radius;
#else
  return (cosine ? cosf(angle) : sinf(angle)) * radius;
#endif
}

struct Launch {
  Op op = Op::Uniform;
  Grid grid;
  /// The generator's state; its offset counts words and is a multiple of four.
  uint64_t seed = 0, offset = 0;
  /// `limit` is the chance of a one, or the end that a uniform range leaves out.
  float scale = 1, shift = 0, limit = 0;
  /// The positions that this launch of PyTorch's covers, and from whose first it counts.
  uint32_t begin = 0, count = 0xFFFFFFFF;
  Block block;
  /// Laid out alike. Only dropout has an input and a mask.
  void* values = nullptr;
  const void* input = nullptr;
  bool* mask = nullptr;
};

template <class T>
SHARDWRIGHT_ON_BOTH void drawItem(const Launch& launch, uint32_t index) {
  Item item = itemAt(launch.block, index);
  Source last{};
  Words words{};
  bool drawn = false;
  for (uint32_t k = 0; k < item.length;
       ++k, item.start += launch.block.strides[0], item.position += launch.block.steps[0]) {
    if (item.position - launch.begin >= launch.count) continue;
    const Source source = sourceOf(launch.grid, item.position - launch.begin);
    if (!drawn || source.thread != last.thread || source.call != last.call)
      words = wordsOf(launch.seed, source.thread, launch.offset / 4 + source.call);
    drawn = true;
    last = source;
    const bool odd = source.lane % 2 == 1;
    const uint32_t first = source.lane < 2 ? words.a : words.c, second = source.lane < 2 ? words.b : words.d;
    const float fraction = fractionOf(odd ? second : first);
    float value = fraction < launch.limit ? 1 : 0;
    if (launch.op == Op::Dropout) {
      launch.mask[item.start] = value != 0;
      value = static_cast<float>(static_cast<const T*>(launch.input)[item.start]) * value * launch.scale;
    } else if (launch.op == Op::Normal) {
      value = fmaf(gaussianOf(first, second, odd), launch.scale, launch.shift);
    } else if (launch.op == Op::Uniform) {
      value = fmaf(fraction, launch.scale, launch.shift);
      if (static_cast<float>(T(value)) == launch.limit) value = launch.shift;
    }
    static_cast<T*>(launch.values)[item.start] = T(value);
  }
}

}  // namespace shardwright::philox
