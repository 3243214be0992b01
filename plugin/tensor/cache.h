#pragma once

#include "plugin/tensor/invocation.h"

namespace shardwright {

/// Everything that a plan depends on. Layouts stand in it by address, so a cached plan must keep them alive.
class CallKey {
 public:
  explicit CallKey(const Invocation& invocation);
  bool operator==(const CallKey& other) const { return words_ == other.words_; }
  size_t hash() const;

 private:
  void add(const IValue& value, bool withFloats, bool isScalar);
  void add(const Invocation::Slot& slot, bool isView);

  c10::SmallVector<int64_t, 48> words_;
};

/// A bounded cache for one thread. Plans are pure functions of their keys, so ranks need not agree on hits.
template <class Plan>
class PlanCache {
 public:
  static constexpr size_t kCapacity = 8192;

  template <class Make>
  std::shared_ptr<const Plan> find(const Invocation& invocation, const Make& make) {
    CallKey key(invocation);
    if (const auto found = recent_.find(key); found != recent_.end()) return found->second;
    const auto old = older_.find(key);
    std::shared_ptr<const Plan> plan = old != older_.end() ? old->second : make();
    if (recent_.size() >= kCapacity / 2) older_ = std::exchange(recent_, {});
    recent_.emplace(std::move(key), plan);
    return plan;
  }

 private:
  struct Hash {
    size_t operator()(const CallKey& key) const { return key.hash(); }
  };
  std::unordered_map<CallKey, std::shared_ptr<const Plan>, Hash> recent_, older_;
};

}  // namespace shardwright
