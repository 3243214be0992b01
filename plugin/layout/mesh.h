#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plugin/layout/backend.h"

namespace shardwright {

/// One coordinate per mesh axis.
using Coordinates = std::vector<int>;

struct Axis {
  std::string name;
  int size = 1;
  /// This rank's place on the axis, which is also its rank in `group`.
  int coordinate = 0;
  /// The name of the c10d process group of the ranks along the axis.
  std::string group;
  /// The device type that the group carries.
  std::string device;
  Backend backend;
  /// The name of its mesh, by which operators find it. Mesh::define sets it.
  std::string mesh;
};

/// Meshes live as long as the process and are compared by address.
struct Mesh {
  static constexpr size_t kMaxAxes = 8;

  /// Such as "dp=2,tp=4"; TorchScript and C++ callers pass this text to name the mesh.
  std::string name;
  std::vector<Axis> axes;
  std::vector<int64_t> ranks;

  /// `ranks` lists the members in row-major order. Defining a mesh again points it at the new groups.
  /// A `label` follows the name, so that a mesh of the library's own takes no name that a user's could have.
  static const Mesh& define(std::vector<Axis> axes, const std::vector<int64_t>& ranks,
                            const std::string& label = "");
  static const Mesh& named(const std::string& name);

  int rank() const { return static_cast<int>(axes.size()); }
  int axisNamed(const std::string& axis) const;
  Coordinates here() const;
  /// This rank's coordinates, with those on `varying` taking every value, in row-major order.
  std::vector<Coordinates> around(const std::vector<int>& varying) const;
  /// Every coordinate, in row-major order, and the place of one in that list.
  std::vector<Coordinates> everywhere() const;
  size_t position(const Coordinates& at) const;
};

/// A virtual mesh has no process groups: one process plays one of its ranks, to see what a plan would do.
inline bool isVirtual(const Axis& axis) { return axis.group.empty(); }
inline bool isVirtual(const Mesh& mesh) { return isVirtual(mesh.axes[0]); }

/// The job's ranks in a mesh, and in this rank's group along an axis. They count from 0 if none were given.
std::vector<int64_t> membersOf(const Mesh& mesh);
std::vector<int64_t> membersOf(const Axis& axis);

inline const Axis& axisOf(const std::string& mesh, const std::string& axis) {
  const Mesh& found = Mesh::named(mesh);
  return found.axes[found.axisNamed(axis)];
}

}  // namespace shardwright
