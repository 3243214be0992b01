// SHARDWRIGHT_CHECK: ranks compare notes before each step that they must take together. The notes go through
// the process group's store, which still works when the ranks disagree on what the next collective is.
#pragma once

#include <atomic>

#include "plugin/layout/layout.h"

namespace shardwright::check {

namespace detail {
extern std::atomic<int> reasons;
}

inline bool isOn() { return detail::reasons.load(std::memory_order_relaxed) > 0; }
/// Reads SHARDWRIGHT_CHECK and SHARDWRIGHT_CHECK_TIMEOUT.
void readEnvironment();
/// Scopes nest. Returns the timeout in force before, for `leave`.
double enter(std::optional<double> timeoutSeconds);
void leave(double timeoutSeconds);

/// Such as " at train.py:31": the innermost Python line outside PyTorch and this package, and the user's own
/// if that is in a library.
std::string sourceLine();
/// One line for each distinct text, with the ranks of the axis that have it.
std::string byRanks(const Axis& axis, const std::vector<std::string>& texts);

/// A tensor that all ranks of an axis should hold the same values of.
struct Replica {
  std::string name;
  int64_t checksum = 0;
};

/// Meets the other ranks of the axis. Returns what is wrong, the same text on all, or nothing. `known` is
/// what this rank has learnt on other axes; it spreads, so a round over all axes leaves the whole mesh
/// informed. Throws if some rank does not come in time.
std::string compare(const Axis& axis, const std::string& step, const std::vector<Replica>& replicas = {},
                    const std::string& known = "");

}  // namespace shardwright::check
