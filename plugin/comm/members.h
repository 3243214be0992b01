// Which ranks of the job a mesh consists of.
#pragma once

#include "plugin/layout/layout.h"

namespace shardwright {

/// A virtual mesh has no process groups: one process plays one of its ranks, to see what a plan would do.
inline bool isVirtual(const Axis& axis) { return axis.group.empty(); }
inline bool isVirtual(const Mesh& mesh) { return isVirtual(mesh.axes[0]); }

/// `ranks` lists the members in row-major order.
void rememberMembers(const Mesh& mesh, const Shape& ranks);
/// They count from 0 if none were given.
Shape membersOf(const Mesh& mesh);
/// The members of this rank's group along the axis.
Shape membersOf(const Axis& axis);

}  // namespace shardwright
