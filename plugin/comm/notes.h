// Short messages through a group's store, which joins the hosts whatever the group's backend carries.
#pragma once

#include <chrono>
#include <stdexcept>

#include "plugin/layout/layout.h"

namespace shardwright {

using Notes = std::vector<std::string>;

/// Not all ranks came to a swap. The text is like "rank 3 did not within 60 s".
struct Absence : std::runtime_error {
  Absence(const Shape& absent, double waited);
};

/// Every rank's note, in the order of the axis. Each topic has its own sequence of swaps. It waits as long as
/// the group's collectives would, and no longer than `limit`.
Notes swapNotes(const Axis& axis, const std::string& topic, const std::string& note,
                std::chrono::milliseconds limit = std::chrono::milliseconds::max());

}  // namespace shardwright
