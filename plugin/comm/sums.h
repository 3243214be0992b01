// How a sum over ranks travels: by the backend's own reduction, or as an exchange and local additions. These
// are the bodies of the operators in collectives.h.
#pragma once

#include "plugin/comm/collectives.h"

namespace shardwright {

/// The flat sum, in the dtype in which it has travelled. With `frugal`, memory counts for more than latency.
Tensor sumWhole(const Tensor& tensor, const Axis& axis, SumType sumType, Memory memory, bool frugal);
/// This rank's part of the sum, for a hop in which all ranks have the same box.
Tensor sumPart(const Tensor& tensor, const Axis& axis, const Hop& hop, SumType sumType);

}  // namespace shardwright
