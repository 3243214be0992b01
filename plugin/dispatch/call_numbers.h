// The Python numbers that operators take during a thorough call of a model. The ranks compare them once, at
// its end.
#pragma once

#include "plugin/dispatch/invocation.h"

namespace shardwright {

void noteNumbers(const Invocation& invocation);

}  // namespace shardwright
