#include "plugin/comm/backends/crowding.h"

#include <ATen/Parallel.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <thread>

#include "plugin/comm/agree.h"

namespace shardwright {
namespace {

std::mutex surveyMutex;
std::map<const Mesh*, bool> surveyed;

int64_t hostDigest() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return static_cast<int64_t>(std::hash<std::string_view>()(name.data()));
}

}  // namespace

void surveyHosts(const Mesh& mesh) {
  const std::lock_guard lock(surveyMutex);
  if (!mesh.axes[0].backend.sharesCores || isVirtual(mesh) || surveyed.contains(&mesh)) return;
  const std::vector<Shape> ranks =
      fromAllRanks({hostDigest(), at::get_num_threads(), std::thread::hardware_concurrency()}, mesh);
  int64_t threads = 0;
  for (const Shape& rank : ranks) threads += rank[1];
  surveyed[&mesh] = threads >= ranks[0][2] &&
                    std::ranges::all_of(ranks, [&](const Shape& rank) { return rank[0] == ranks[0][0]; });
}

bool isCrowded(const Mesh& mesh) {
  const std::lock_guard lock(surveyMutex);
  const auto found = surveyed.find(&mesh);
  return found != surveyed.end() && found->second;
}

}  // namespace shardwright
