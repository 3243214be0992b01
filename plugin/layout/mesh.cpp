#include "plugin/layout/mesh.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>

#include "plugin/layout/error.h"

namespace shardwright {
namespace {

std::mutex meshesMutex;

// Never destroyed: tensors that outlive main() still point into it.
std::map<std::string, Mesh>& meshes() {
  static auto* const all = new std::map<std::string, Mesh>;
  return *all;
}

}  // namespace

const Mesh& Mesh::define(std::vector<Axis> axes, const std::vector<int64_t>& ranks,
                         const std::string& label) {
  if (axes.empty() || axes.size() > kMaxAxes)
    refuse("a mesh has 1 to ", kMaxAxes, " axes, but this one has ", axes.size(), ". Merge or add axes.");
  std::string shape;
  for (const Axis& axis : axes) {
    if (axis.coordinate < 0 || axis.coordinate >= axis.size)
      refuse("this rank is at ", axis.coordinate, " on axis '", axis.name, "' of size ", axis.size,
             ". Use a mesh only on the ranks that belong to it.");
    shape += text(shape.empty() ? "" : ",", axis.name, "=", axis.size);
  }
  shape += label;
  const std::lock_guard lock(meshesMutex);
  for (int copy = 1;; ++copy) {
    const std::string name = copy == 1 ? shape : text(shape, "#", copy);
    Mesh& mesh = meshes().try_emplace(name, Mesh{name, axes, ranks}).first->second;
    const auto samePlace = [](const Axis& a, const Axis& b) {
      return a.coordinate == b.coordinate && a.device == b.device;
    };
    if (mesh.ranks != ranks || !std::ranges::equal(mesh.axes, axes, samePlace)) continue;
    // Cached choices depend on the backend, and the library's own meshes stand for several.
    if (!label.empty() && mesh.axes[0].backend != axes[0].backend) continue;
    for (size_t a = 0; a < axes.size(); ++a) {
      mesh.axes[a].group = axes[a].group;
      mesh.axes[a].backend = axes[a].backend;
      mesh.axes[a].mesh = name;
    }
    return mesh;
  }
}

const Mesh& Mesh::named(const std::string& name) {
  const std::lock_guard lock(meshesMutex);
  const auto entry = meshes().find(name);
  if (entry != meshes().end()) return entry->second;
  std::string known;
  for (const auto& [other, _] : meshes()) known += text(" '", other, "'");
  refuse("there is no mesh '", name,
         "'. Create it with sw.mesh first. Known meshes:", known.empty() ? " none" : known);
}

int Mesh::axisNamed(const std::string& axis) const {
  const auto found = std::ranges::find(axes, axis, &Axis::name);
  if (found == axes.end()) refuse("mesh ", name, " has no axis '", axis, "'. Name one of its axes.");
  return static_cast<int>(found - axes.begin());
}

Coordinates Mesh::here() const {
  Coordinates at;
  for (const Axis& axis : axes) at.push_back(axis.coordinate);
  return at;
}

std::vector<Coordinates> Mesh::around(const std::vector<int>& varying) const {
  std::vector<Coordinates> all{here()};
  for (const int a : varying) {
    std::vector<Coordinates> longer;
    for (Coordinates at : all)
      for (at[a] = 0; at[a] < axes[a].size; ++at[a]) longer.push_back(at);
    all = std::move(longer);
  }
  return all;
}

std::vector<Coordinates> Mesh::everywhere() const {
  std::vector<int> all(axes.size());
  std::iota(all.begin(), all.end(), 0);
  return around(all);
}

size_t Mesh::position(const Coordinates& at) const {
  size_t index = 0;
  for (int a = 0; a < rank(); ++a) index = index * axes[a].size + at[a];
  return index;
}

std::vector<int64_t> membersOf(const Mesh& mesh) {
  std::vector<int64_t> counted(mesh.everywhere().size());
  std::iota(counted.begin(), counted.end(), 0);
  return mesh.ranks.size() == counted.size() ? mesh.ranks : counted;
}

std::vector<int64_t> membersOf(const Axis& axis) {
  const std::lock_guard lock(meshesMutex);
  for (const auto& [name, mesh] : meshes()) {
    const auto own = std::ranges::find(mesh.axes, axis.group, &Axis::group);
    if (own == mesh.axes.end() || own->size != axis.size || (!axis.mesh.empty() && axis.mesh != name))
      continue;
    const std::vector<int64_t> all = membersOf(mesh);
    std::vector<int64_t> line;
    for (const Coordinates& at : mesh.around({mesh.axisNamed(own->name)}))
      line.push_back(all[mesh.position(at)]);
    return line;
  }
  return membersOf(Mesh{"", {axis}});
}

}  // namespace shardwright
