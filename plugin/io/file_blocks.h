// A rank's piece as files see it. A plain tensor counts as a piece that is the whole.
#pragma once

#include "plugin/tensor/api.h"

namespace shardwright {

/// Pays a pending sum in place, which is a collective. Any other tensor is left as it is.
void settle(const Tensor& tensor);

/// A rectangle of the global tensor, and a plain alias of its part of the piece.
struct Block {
  Shape offsets;
  Tensor data;
};

/// Cuts the piece into rectangles of at most `maxBytes`. A tensor without elements has one, which is empty.
std::vector<Block> blocksOf(const Tensor& tensor, int64_t maxBytes);

/// Fills the piece from a file that holds all of the tensor, in row-major order from byte `offset` on. It
/// needs a few megabytes beside the piece.
void readPiece(const Tensor& tensor, const std::string& path, int64_t offset, at::ScalarType stored);

}  // namespace shardwright
