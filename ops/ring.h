// Ring attention: keys and values visit each rank one piece at a time.
#pragma once

#include "ops/support.h"

namespace shardwright {

/// Dims of a query, key or value.
constexpr int64_t kHead = 1, kSequence = 2;

/// Runs the CPU's fused attention operator, or its backward, on sharded tensors. The queries' sequence must
/// be split on every axis that splits the keys'.
Stack attendInRing(const Call& call);

}  // namespace shardwright
