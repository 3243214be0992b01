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

// The meshes of one shape, by this rank's coordinates and device in them, and by their members.
struct Copies {
  int count = 0;
  std::map<std::pair<std::string, std::vector<int64_t>>, std::vector<Mesh*>> byPlace;
};

std::map<std::string, Copies>& copiesByShape() {
  static auto* const all = new std::map<std::string, Copies>;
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
  std::string place;
  for (const Axis& axis : axes) place += text(axis.coordinate, " ", axis.device, ",");
  const std::lock_guard lock(meshesMutex);
  Copies& copies = copiesByShape()[shape];
  std::vector<Mesh*>& alike = copies.byPlace[{place, ranks}];
  // Cached choices depend on the backend, and the library's own meshes stand for several.
  auto found = std::ranges::find_if(
      alike, [&](const Mesh* known) { return label.empty() || known->axes[0].backend == axes[0].backend; });
  if (found == alike.end()) {
    const std::string name = ++copies.count == 1 ? shape : text(shape, "#", copies.count);
    found = alike.insert(found, &meshes().try_emplace(name, Mesh{name, axes, ranks}).first->second);
  }
  Mesh& mesh = **found;
  for (size_t a = 0; a < axes.size(); ++a) {
    mesh.axes[a].group = axes[a].group;
    mesh.axes[a].backend = axes[a].backend;
    mesh.axes[a].mesh = mesh.name;
  }
  return mesh;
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
  size_t count = 1;
  for (const Axis& axis : mesh.axes) count *= axis.size;
  std::vector<int64_t> counted(count);
  std::iota(counted.begin(), counted.end(), 0);
  return mesh.ranks.size() == counted.size() ? mesh.ranks : counted;
}

std::vector<int64_t> membersOf(const Axis& axis) {
  const std::lock_guard lock(meshesMutex);
  const auto [first, last] =
      axis.mesh.empty() ? std::pair(meshes().begin(), meshes().end()) : meshes().equal_range(axis.mesh);
  for (const auto& [name, mesh] : std::ranges::subrange(first, last)) {
    const auto own = std::ranges::find(mesh.axes, axis.group, &Axis::group);
    if (own == mesh.axes.end() || own->size != axis.size) continue;
    const std::vector<int64_t> all = membersOf(mesh);
    std::vector<int64_t> line;
    for (const Coordinates& at : mesh.around({mesh.axisNamed(own->name)}))
      line.push_back(all[mesh.position(at)]);
    return line;
  }
  return membersOf(Mesh{"", {axis}});
}

}  // namespace shardwright
