// One call of real dispatch on a virtual mesh and on pieces without data, as the planner prices it.
//
// What it costs to bring an operand to another layout depends on the calls before: a gather may be shared,
// and a sum is paid once. So a dry run only notes these reads, and leaves their price to whoever follows the
// whole step.
#pragma once

#include <array>
#include <map>

#include "plugin/comm/traffic.h"
#include "plugin/tensor/value.h"

namespace shardwright {

class DryRun {
 public:
  struct Read {
    size_t operand;
    LayoutPtr layout;
    /// Whether a gather is kept for the next reader, as `obtain` does and `gathered` does not.
    bool shares;
  };

  /// Lasts for a scope, on this thread.
  explicit DryRun(bool backward) : asIfInBackward_(backward) { current = this; }
  ~DryRun() { current = nullptr; }
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  static DryRun* open() { return current; }

  /// The piece under `layout` if the value is an operand's, or else undefined.
  Tensor read(Value& value, const LayoutPtr& layout, bool shares);
  void remember(const Value& value);

  /// One per tensor among the arguments; null for a Python number.
  std::vector<ValuePtr> operands;
  /// What gradientHint answers.
  std::array<LayoutPtr, 2> hints;
  /// What the rule's hook sent in earlier dry runs of this call, by the layouts chosen for the operands.
  using HookLog = std::map<std::vector<LayoutPtr>, std::vector<traffic::Event>>;
  HookLog* hookLog = nullptr;

  std::vector<Read> reads;
  /// The operands that rememberLayout was called on.
  std::vector<size_t> remembered;
  /// A rule's hook ran in the operator's place.
  bool hooked = false;

 private:
  static inline thread_local DryRun* current = nullptr;
  AsIfInBackward asIfInBackward_;
};

/// A piece without data, whose dims lie in memory as `order` implies.
Tensor pieceWithoutData(const Layout& layout, at::IntArrayRef order, at::ScalarType dtype);

}  // namespace shardwright
