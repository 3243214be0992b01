// What code below the compiler knows of a graph that is being recorded. The recorder sees operators only.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <string>

#include "plugin/torch_internals.h"

namespace shardwright {

/// Whether the operators that this thread calls now go into a graph.
inline bool isRecording() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  return (keys.included_ - keys.excluded_).has(kRecordKey);
}

/// Keeps work that is no part of the computation, such as planning, out of a recording.
struct Unrecorded {
  c10::impl::ExcludeDispatchKeyGuard pause{kRecordKey};
};

/// Reports work that a graph cannot hold, if one is being recorded. The caller goes on with it.
void cannotRecord(const std::string& what);

/// Counts this thread's work that no graph can hold, but that the compiler can leave between two graphs.
struct HostWork {
  /// Operators that have read values to keep a split, and all other such work.
  int64_t reads = 0, others = 0;
  /// Whether such an operator ends a recording of forward. If not, it gathers there.
  bool readsEndRecording = false;
};
HostWork& hostWork();
/// Counts other work, and reports it as cannotRecord does. Returns whether a graph is being recorded.
bool needHost(const std::string& what);

/// Starts this thread's recording, whose first such report goes to `refusal`. Null ends it.
void setRecording(std::string* refusal);

}  // namespace shardwright
