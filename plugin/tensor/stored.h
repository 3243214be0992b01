// Gathering `F` parameters: ahead of their use, and once per step if they keep the copy.
#pragma once

#include "plugin/tensor/tensor.h"

namespace shardwright {

/// The root's piece with its `F` axes among `axes`, a bit each, made whole.
Piece gatherStored(Value& root, uint8_t axes);

/// From now on the gathered copy stays until the parameter is next written, as in ZeRO-2.
void keepGathered(const Tensor& parameter, bool keep);

}  // namespace shardwright
