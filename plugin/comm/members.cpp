#include "plugin/comm/members.h"

#include <map>
#include <mutex>
#include <numeric>

namespace shardwright {
namespace {

std::mutex membersMutex;
std::map<const Mesh*, Shape> meshMembers;
std::map<std::string, Shape> groupMembers;

int64_t rankCount(const Mesh& mesh) {
  int64_t count = 1;
  for (const Axis& axis : mesh.axes) count *= axis.size;
  return count;
}

template <class Key>
Shape knownOrCounted(const std::map<Key, Shape>& known, const Key& key, int64_t count) {
  const std::lock_guard lock(membersMutex);
  if (const auto found = known.find(key); found != known.end() && std::ssize(found->second) == count)
    return found->second;
  Shape ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

void rememberMembers(const Mesh& mesh, const Shape& ranks) {
  if (std::ssize(ranks) != rankCount(mesh)) return;
  const std::lock_guard lock(membersMutex);
  meshMembers[&mesh] = ranks;
  for (int a = 0; a < mesh.rank(); ++a) {
    Shape line;
    for (const Coordinates& at : mesh.around({a})) {
      int64_t position = 0;
      for (int b = 0; b < mesh.rank(); ++b) position = position * mesh.axes[b].size + at[b];
      line.push_back(ranks[position]);
    }
    groupMembers[mesh.axes[a].group] = std::move(line);
  }
}

Shape membersOf(const Mesh& mesh) { return knownOrCounted(meshMembers, &mesh, rankCount(mesh)); }
Shape membersOf(const Axis& axis) { return knownOrCounted(groupMembers, axis.group, axis.size); }

}  // namespace shardwright
