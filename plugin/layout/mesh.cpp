#include "plugin/layout/mesh.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "plugin/layout/error.h"

namespace shardwright {
namespace {

struct Known {
  Mesh mesh;
  std::vector<int64_t> ranks;
};

std::mutex meshesMutex;

// Never destroyed: tensors that outlive main() still point into it.
std::map<std::string, Known>& meshes() {
  static auto* const all = new std::map<std::string, Known>;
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
    auto [entry, fresh] = meshes().try_emplace(name, Known{{name, axes}, ranks});
    Mesh& mesh = entry->second.mesh;
    const auto samePlace = [](const Axis& a, const Axis& b) {
      return a.coordinate == b.coordinate && a.device == b.device;
    };
    if (entry->second.ranks != ranks || !std::ranges::equal(mesh.axes, axes, samePlace)) continue;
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
  if (entry != meshes().end()) return entry->second.mesh;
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

}  // namespace shardwright
