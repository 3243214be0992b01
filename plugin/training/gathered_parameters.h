// Gathering `F` parameters: by blocks where the backend gains from it, ahead of their use, and once per step
// if they keep the copy.
#pragma once

#include "plugin/tensor/tensor.h"

namespace shardwright {

/// The root's piece with its `F` axes among `axes`, a bit each, made whole.
Piece gatherStored(Value& root, uint8_t axes);

/// An `F` parameter under a layout that is whole on some of its `F` axes, from its bundle. For reading.
Tensor gatheredCopy(Value& root, const LayoutPtr& layout, at::ScalarType dtype);

/// The root that a cast was made from, and its stamp at the time.
struct CastOrigin {
  c10::weak_intrusive_ptr<Value> root;
  uint64_t stamp;
};

/// From now on the cast shares gathers with `source`'s other casts, or is gathered with its bundle.
void noteCast(Value& cast, Value& source);
/// Whether the root is such a cast, and has not been written since.
bool isFreshCast(Value& root);

/// `blocks` has a number for each parameter, in the order of the model; a negative one is for those around
/// the blocks. All ranks call this alike. It does little if nothing has changed since the last call.
void bundleParameters(at::TensorList parameters, at::IntArrayRef blocks);

/// From now on the gathered copy stays until the parameter is next written, as in ZeRO-2.
void keepGathered(const Tensor& parameter, bool keep);

}  // namespace shardwright
