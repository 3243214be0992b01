// Moving a rank's piece from one layout to another, and fetching indices that other ranks own.
#pragma once

#include "plugin/comm/collectives.h"

namespace shardwright {

/// This rank's part of a tensor.
struct Piece {
  Tensor data;
  LayoutPtr layout;
};

/// The piece under `to`. It may be, or alias, the one given.
Tensor transfer(const Piece& piece, const LayoutPtr& to, SumType sumType = {},
                Memory memory = Memory::Needed);

/// Fills `into` with the indices of `dim` that this rank needs, in ascending order. `data` lies as `layout`
/// says along `dim`; its other dims may have grown halos already.
void fetch(const Tensor& data, const Layout& layout, int64_t dim, const Needs& needs, const Tensor& into);
/// The gradient of fetch: each index goes back to its owner, who adds up what arrives.
Tensor sendHome(const Tensor& fetched, const Layout& layout, int64_t dim, const Needs& needs);

}  // namespace shardwright
