#pragma once

#include "plugin/dispatch/invocation.h"

namespace shardwright {

/// Whether the operand may hold memory that nothing has written yet.
bool isUnread(const Invocation& invocation, const Invocation::Slot& slot);

/// For SHARDWRIGHT_CHECK: raises on every rank unless all are about to make this call, with equal values in
/// its replicated operands. Calls that one rank may make alone, and those made inside this one, are passed
/// over.
class CheckedCall {
 public:
  explicit CheckedCall(const Invocation& invocation);
  ~CheckedCall();
  CheckedCall(const CheckedCall&) = delete;
  CheckedCall& operator=(const CheckedCall&) = delete;
};

}  // namespace shardwright
