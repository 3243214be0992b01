// Whether communication can run beside computation, or would only interrupt it.
#pragma once

#include "plugin/layout/mesh.h"

namespace shardwright {

/// A collective the first time that a mesh is passed whose backend shares the ranks' cores.
void surveyHosts(const Mesh& mesh);
/// Whether the survey found all ranks on one host, with no core to spare. Equal on all ranks.
bool isCrowded(const Mesh& mesh);

}  // namespace shardwright
