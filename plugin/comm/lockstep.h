// Keeping the ranks of a group from pairing collectives that do not belong together.
//
// A rank starts a collective at once only if it is the one that the group's forecast expects. Before any
// other, its host meets the other hosts, and they compare what they are about to do. All ranks have the same
// forecast, so of two unrelated collectives at most one starts, and a steady step sends nothing extra. A rank
// that waits for one which went another way is woken by watch.h.
#pragma once

#include <string_view>

#include "plugin/layout/layout.h"

namespace shardwright::lockstep {

/// The most numbers that a rank can bring to a meeting.
constexpr size_t kMaxNumbers = 253;

/// The Subject of a bucket's sum, which is the same whichever call makes a rank start it.
constexpr uint64_t kBucketLabel = 1;

/// Call before a collective. `bytes` is any size of it on which all ranks agree.
void precede(const Axis& axis, std::string_view kind, int64_t bytes);
/// The program has begun an asynchronous collective on the streams that ours use. A rank may do so earlier
/// than the others, so they do not meet for it, but the next of ours is another one after it.
void noteUnawaited(const Axis& axis);
/// Every rank's numbers, one after another. It raises on all if they came for different things.
Shape meet(const Axis& axis, std::string_view kind, const Shape& numbers);
/// Call where a model's call begins, and the mesh's ranks have just met.
void restart(const Mesh& mesh);

}  // namespace shardwright::lockstep
