// Gathering `F` parameters: by blocks where the backend gains from it, ahead of their use, and once per step
// if they keep the copy.
#pragma once

#include "plugin/tensor/tensor.h"

namespace shardwright {

/// The root's piece with its `F` axes among `axes`, a bit each, made whole.
Piece gatherStored(Value& root, uint8_t axes);

/// If `source` is an `F` parameter, its cast is from now on gathered in its stead, with its bundle.
void noteCast(Value& cast, Value& source);

/// `blocks` has a number for each parameter, in the order of the model; a negative one is for those around
/// the blocks. All ranks call this alike. It does little if nothing has changed since the last call.
void bundleParameters(at::TensorList parameters, at::IntArrayRef blocks);

/// From now on the gathered copy stays until the parameter is next written, as in ZeRO-2.
void keepGathered(const Tensor& parameter, bool keep);

}  // namespace shardwright
