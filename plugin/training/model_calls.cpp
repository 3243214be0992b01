#include "plugin/training/model_calls.h"

#include <mutex>
#include <ranges>

#include "plugin/comm/agree.h"
#include "plugin/comm/lockstep.h"
#include "plugin/comm/traffic.h"
#include "plugin/operators.h"
#include "plugin/tensor/tensor.h"
#include "plugin/training/replica_hashes.h"
#include "plugin/training/shared_random.h"

namespace shardwright {
namespace {

constexpr const char* kCallCause = "shardwright::call";

struct EditCounts {
  int64_t all = 0, fed = 0;
};
std::mutex editsMutex;
auto* const editCounts = new std::map<const Mesh*, EditCounts>;

Shape editsOn(const std::string& mesh) {
  const Mesh* key = &Mesh::named(mesh);
  const std::lock_guard lock(editsMutex);
  return {(*editCounts)[key].all, (*editCounts)[key].fed};
}

// All of it takes one exchange. `facts` must be equal on all ranks, as must the plain ones among `tensors`.
// `changes` counts what has happened to the parameters, and is negative if they need a look in any case.
// Returns whether the arguments may differ, two ranks whose values do, and whether that look is due.
std::tuple<bool, std::string, bool> compareModelCall(const std::string& name, at::TensorList tensors,
                                                     const std::string& facts, int64_t changes, bool first) {
  enum : uint8_t { kSeeds, kForm, kChanges };
  const traffic::Cause cause(kCallCause);
  const Mesh& mesh = Mesh::named(name);
  uint64_t form = std::hash<std::string>()(facts);
  for (const Tensor& tensor : tensors) {
    form = mixed(form, static_cast<uint64_t>(tensor.scalar_type()));
    if (tensor.is_nested()) continue;
    for (const int64_t size : tensor.sizes()) form = mixed(form, size);
  }
  Shape report{static_cast<int64_t>(SharedRandom::digest(mesh)), static_cast<int64_t>(form), changes};
  ReplicaHash hash(tensors, {.mesh = mesh, .name = "an argument of the model", .restart = first});
  hash.appendTo(report);
  const std::vector<Shape> reports = fromAllRanks(report, mesh);
  lockstep::restart(mesh);
  const auto differs = [&](size_t k) {
    return std::ranges::any_of(reports, [&](const Shape& other) { return other[k] != report[k]; });
  };
  SharedRandom::noteSeeds(mesh, differs(kSeeds));
  const std::optional<std::string> ranks = hash.unlike(reports);
  return {ranks || differs(kForm), ranks && hash.isLate() ? *ranks : "", changes < 0 || differs(kChanges)};
}

bool replicasDiffer(const Tensor& parameter, const Mesh& mesh) {
  const Layout& layout = *layoutOf(parameter);
  bool replicated = false;
  for (int a = 0; a < mesh.rank(); ++a) replicated |= layout[a].isWhole() && mesh.axes[a].size > 1;
  if (!replicated) return false;
  const std::vector<Shape> hashes = fromAllRanks({hashNow(pieceOf(parameter))}, mesh);
  return std::ranges::any_of(mesh.everywhere(), [&](const Coordinates& at) {
    Coordinates first = at;
    for (int a = 0; a < mesh.rank(); ++a) first[a] = layout[a].isWhole() ? 0 : first[a];
    return hashes[mesh.position(at)] != hashes[mesh.position(first)];
  });
}

// The position of the first parameter that the ranks have written to in unlike ways, or -1. Such a one stays
// spoiled until its replicas are equal again or, if it is split, until all ranks have overwritten it.
int64_t firstSpoiled(at::TensorList parameters, const std::string& name) {
  enum : uint8_t { kCount, kFed, kFields };
  const traffic::Cause cause(kCallCause);
  const Mesh& mesh = Mesh::named(name);
  Shape report;
  for (const Tensor& parameter : parameters) {
    const Record::Edits& edits = valueOf(parameter).record().edits;
    report.insert(report.end(), {edits.count, edits.fed ? 1 : 0});
  }
  const std::vector<Shape> reports = fromAllRanks(report, mesh);
  int64_t found = -1;
  for (size_t k = 0; k < parameters.size(); ++k) {
    const auto [least, most] = std::ranges::minmax(
        reports | std::views::transform([&](const Shape& other) { return other[k * kFields + kCount]; }));
    const auto feeders =
        std::ranges::count(reports, 1, [&](const Shape& other) { return other[k * kFields + kFed]; });
    Record::Edits& edits = valueOf(parameters[k]).record().edits;
    const bool uneven = least != most || (edits.spoiled && feeders < std::ssize(reports));
    const bool spoiled = (uneven && layoutOf(parameters[k])->hasSplit()) ||
                         ((uneven || feeders > 0) && replicasDiffer(parameters[k], mesh));
    edits = {.spoiled = spoiled};
    if (spoiled && found < 0) found = static_cast<int64_t>(k);
  }
  return found;
}

void takeFirstRanks(const Tensor& parameter, const std::string& name) {
  const traffic::Cause cause(kCallCause);
  const Mesh& mesh = Mesh::named(name);
  const at::NoGradGuard noGrad;
  if (!ranksAgree(hashNow(parameter), mesh)) parameter.copy_(fromFirstRank(parameter.detach(), mesh));
}

void finishComparisons(const std::string& step) {
  const traffic::Cause cause(step.c_str());
  ReplicaHash::finishAll();
}

}  // namespace

void noteEdit(Record& parameter, const Mesh& mesh, bool fed) {
  ++parameter.edits.count;
  parameter.edits.fed |= fed;
  const std::lock_guard lock(editsMutex);
  EditCounts& counts = (*editCounts)[&mesh];
  ++counts.all;
  counts.fed += fed ? 1 : 0;
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative("edits_on(str mesh) -> int[]"), editsOn);
  m.def(conservative("compare_call(str mesh, Tensor[] tensors, str facts, int changes, bool first) -> (bool, "
                     "str, bool)"),
        compareModelCall);
  m.def(conservative("first_spoiled(Tensor[] parameters, str mesh) -> int"), firstSpoiled);
  m.def(conservative("take_first_ranks(Tensor parameter, str mesh) -> ()"), takeFirstRanks);
  m.def(conservative("finish_comparisons(str step) -> ()"), finishComparisons);
}

}  // namespace shardwright
