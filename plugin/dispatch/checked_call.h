#pragma once

#include "plugin/dispatch/invocation.h"
#include "plugin/layout/thread_scope.h"

namespace shardwright {

/// Whether the operand may hold memory that nothing has written yet.
bool isUnread(const Invocation& invocation, const Invocation::Slot& slot);

/// For SHARDWRIGHT_CHECK: raises on every rank unless all are about to make this call, with equal values in
/// its replicated operands. Calls that one rank may make alone, and those made inside this one, are passed
/// over.
class CheckedCall {
 public:
  explicit CheckedCall(const Invocation& invocation);

 private:
  using Scope = ThreadScope<CheckedCall>;
  std::optional<Scope> scope_;
};

}  // namespace shardwright
