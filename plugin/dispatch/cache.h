#pragma once

#include "plugin/dispatch/invocation.h"

namespace shardwright {

/// Everything that a plan depends on. Layouts stand in it by address, so a cached plan must keep them alive.
class CallKey {
 public:
  explicit CallKey(const Invocation& invocation);
  explicit CallKey(std::span<const LayoutPtr> layouts);
  bool operator==(const CallKey& other) const { return words_ == other.words_; }
  size_t hash() const;

 private:
  void add(const IValue& value, bool withFloats, bool isScalar);
  void add(const Invocation::Slot& slot, bool isView);

  c10::SmallVector<int64_t, 48> words_;
};

/// Says how long to keep a plan, on a clock that counts misses.
///
/// A plan's many small allocations lie between the activations of the step that made it, and keep the gaps
/// that those leave from merging. Under ever new shapes, a cache that kept every plan would so grow the heap
/// by several times its own size. A plan therefore stays for long only if its key has missed before.
class Lifetimes {
 public:
  static constexpr int64_t kShort = 256, kLong = 8192;

  int64_t now() const { return misses_; }
  /// Returns for how many further misses the new plan may go unused.
  int64_t miss(size_t hash);

 private:
  static constexpr int kHashBits = 20;

  int64_t misses_ = 0;
  std::vector<bool> missedLately_ = std::vector<bool>(1 << kHashBits), missedEarlier_ = missedLately_;
};

/// A bounded cache for one thread. Plans are pure functions of their keys, so ranks need not agree on hits.
template <class CallPlan>
class PlanCache {
 public:
  static constexpr size_t kCapacity = 8192;

  template <class Make>
  std::shared_ptr<const CallPlan> find(CallKey&& key, const Make& make) {
    if (const auto found = plans_.find(key); found != plans_.end()) {
      found->second.lastUse = lifetimes_.now();
      return found->second.plan;
    }
    std::shared_ptr<const CallPlan> plan = make();
    const int64_t lifetime = lifetimes_.miss(key.hash()), now = lifetimes_.now();
    if (now % Lifetimes::kShort == 0) {
      std::erase_if(plans_,
                    [&](const auto& kept) { return now - kept.second.lastUse > kept.second.lifetime; });
      if (plans_.size() > kCapacity) plans_.clear();
    }
    plans_.emplace(std::move(key), Kept{plan, now, lifetime});
    return plan;
  }

 private:
  struct Hash {
    size_t operator()(const CallKey& key) const { return key.hash(); }
  };
  struct Kept {
    std::shared_ptr<const CallPlan> plan;
    int64_t lastUse, lifetime;
  };
  std::unordered_map<CallKey, Kept, Hash> plans_;
  Lifetimes lifetimes_;
};

}  // namespace shardwright
