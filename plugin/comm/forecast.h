// Which collective a group will run next, judging by what it has run. See lockstep.h for why that matters.
#pragma once

#include <array>
#include <unordered_map>

#include "plugin/comm/subject.h"

namespace shardwright {

/// Ranks that have told it of the same collectives expect the same one, and only that one.
class Forecast {
 public:
  struct Collective {
    uint64_t label = 0;
    int64_t size = 0;
    bool operator==(const Collective&) const = default;
  };

  bool expects(const Collective& next) const {
    const Collective* before = precedent();
    if (before == nullptr || before->label != next.label) return false;
    const auto change = resized_.find(before->size);
    return next.size == (change == resized_.end() ? before->size : change->second);
  }

  void learn(const Collective& next) {
    if (successors_.size() + resized_.size() > kMaxKnown) *this = {};
    // A longer batch changes many collectives alike, so one surprise serves for all.
    if (const Collective* before = precedent(); before != nullptr && before->label == next.label)
      resized_[before->size] = next.size;
    for (const uint64_t context : contexts())
      if (context != 0) successors_[context] = next;
    path_ = path_ != 0 && ++steps_ < kMaxPath ? mixed(path_, next.label) : 0;
    last_ = next;
  }

  /// A call of a model begins, which will probably go as the one before it did.
  void restart() {
    path_ = mixed(1, last_.label);
    steps_ = 0;
    resized_.clear();
  }

 private:
  static constexpr size_t kMaxKnown = 1 << 17, kMaxPath = 1 << 14;

  /// The most telling comes first: all since the restart, the last collective, and its label alone.
  std::array<uint64_t, 3> contexts() const {
    return {path_, mixed(mixed(2, last_.label), last_.size), mixed(3, last_.label)};
  }

  const Collective* precedent() const {
    for (const uint64_t context : contexts())
      if (const auto found = successors_.find(context); found != successors_.end()) return &found->second;
    return nullptr;
  }

  std::unordered_map<uint64_t, Collective> successors_;
  std::unordered_map<int64_t, int64_t> resized_;
  Collective last_;
  uint64_t path_ = 0;
  size_t steps_ = 0;
};

}  // namespace shardwright
