// The launches that draw a piece.
#pragma once

#include "ops/random/philox.h"

namespace shardwright::philox {

struct DrawPlan {
  /// Lacks the block, the addresses and the generator's state.
  Launch launch;
  /// PyTorch's launches: the elements of each, and how far the generator's offset has moved before it.
  struct Segment {
    Range positions;
    int64_t offset;
  };
  std::vector<Segment> segments;
  /// None for an empty piece.
  std::vector<Block> blocks;
  /// The dims from the outermost in memory to the innermost, and the piece's geometry.
  at::DimVector order, sizes, strides;
  /// The elements of the whole, and how far they move the generator's offset.
  int64_t numel = 0, advance = 0;
};

/// Nothing if the draw is not of a kind that the kernel knows, or the piece is too ragged.
std::optional<DrawPlan> planOf(const Request& request, uint32_t threads);
/// Draws from the given state, and leaves the generator alone.
Pieces carryOut(const DrawPlan& plan, const Request& request, Engine& engine, uint64_t seed, uint64_t offset);

}  // namespace shardwright::philox
