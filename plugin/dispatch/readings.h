// What operators read during a call of a model besides sharded tensors: Python numbers and plain tensors.
// A thorough call compares those before it returns, and any other leaves them to the backlog.
#pragma once

#include "plugin/dispatch/invocation.h"
#include "plugin/layout/thread_scope.h"

namespace shardwright::readings {

enum class Call : uint8_t { None, Ordinary, Thorough };

/// The innermost call of a model that this thread is in, if that is on this mesh.
Call callOn(const Mesh& mesh);

void noteNumbers(const Invocation& invocation);

/// For a scope, this thread notes no numbers.
using WithoutNumbers = ThreadScope<struct WithoutNumbersTag>;

/// `op` must outlive the job.
void noteTensor(const Mesh& mesh, const char* op, const Tensor& plain);
/// Adds all that has been noted to the mesh's backlog. All ranks do so at the same point.
void handOver(const Mesh& mesh);

}  // namespace shardwright::readings
