#pragma once

#include "plugin/dispatch/invocation.h"

namespace shardwright {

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
