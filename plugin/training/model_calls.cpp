#include "plugin/training/model_calls.h"

#include <mutex>
#include <ranges>

#include "plugin/comm/agree.h"
#include "plugin/comm/lockstep.h"
#include "plugin/comm/recording.h"
#include "plugin/comm/traffic.h"
#include "plugin/dispatch/readings.h"
#include "plugin/layout/error.h"
#include "plugin/operators.h"
#include "plugin/rules/call.h"
#include "plugin/tensor/tensor.h"
#include "plugin/training/backlog.h"
#include "plugin/training/replica_hashes.h"
#include "plugin/training/shared_random.h"

namespace shardwright {
namespace {

constexpr const char* kCallCause = "shardwright::call";

// A parameter that is filled at every step, as from master weights, keeps no sample of each filling.
constexpr uint32_t kSampledEdits = 4;

struct EditCounts {
  int64_t all = 0, fed = 0, accumulations = 0;
  /// Parameters whose pieces the program has had, with the count of its writes to them.
  std::map<const Value*, std::pair<c10::weak_intrusive_ptr<Value>, uint32_t>> handedOut;
};
std::mutex editsMutex;
auto* const editCounts = new std::map<const Mesh*, EditCounts>;

Shape editsOn(const std::string& mesh) {
  const Mesh* key = &Mesh::named(mesh);
  const std::lock_guard lock(editsMutex);
  EditCounts& counts = (*editCounts)[key];
  std::erase_if(counts.handedOut, [](const auto& entry) { return entry.second.first.expired(); });
  for (auto& [weak, seen] : std::views::values(counts.handedOut)) {
    const ValuePtr root = weak.lock();
    if (!root || std::exchange(seen, root->record().rawStamp()) == root->record().rawStamp()) continue;
    // A rank may skip an empty piece, so only replicas can be held to it.
    if (replicatedAxes(*root->lastLayout()) == 0) continue;
    root->record().edits.fed = true;
    ++counts.all;
    ++counts.fed;
  }
  return {counts.all, counts.fed, counts.accumulations};
}

// The pieces of the arguments that the program has sharded itself, by the axes on which they are replicas.
std::map<unsigned, std::vector<Tensor>> replicasAmong(at::TensorList tensors, const Mesh& mesh) {
  std::map<unsigned, std::vector<Tensor>> pieces;
  for (const Tensor& tensor : tensors) {
    if (!isSharded(tensor) || valueOf(tensor).record().provenance.isOfModel()) continue;
    const Layout& layout = *valueOf(tensor).layout();
    const unsigned axes = &layout.mesh() == &mesh ? replicatedAxes(layout) : 0;
    if (axes != 0 && valueOf(tensor).isReadable()) pieces[axes].push_back(pieceOf(tensor));
  }
  return pieces;
}

// All of it takes one exchange. `facts` must be equal on all ranks, as must the plain ones among `tensors`.
// `signals` may differ, and are for the caller to act on. Returns whether the arguments may differ, and a 1
// for each signal that differs.
std::tuple<bool, Shape> compareModelCall(const std::string& name, at::TensorList tensors,
                                         const std::string& facts, const Shape& signals, bool first) {
  enum : uint8_t { kSeeds, kForm, kSignals };
  const traffic::Cause cause(kCallCause);
  const traffic::Diversion unlogged;
  const Mesh& mesh = Mesh::named(name);
  readings::handOver(mesh);
  uint64_t form = std::hash<std::string>()(facts);
  for (const Tensor& tensor : tensors) {
    form = mixed(form, static_cast<uint64_t>(tensor.scalar_type()));
    if (tensor.is_nested()) continue;
    for (const int64_t size : tensor.sizes()) form = mixed(form, size);
  }
  Shape report{static_cast<int64_t>(SharedRandom::digest(mesh)), static_cast<int64_t>(form)};
  report.insert(report.end(), signals.begin(), signals.end());
  ReplicaHash hash(tensors, {.mesh = mesh, .name = "an argument of the model", .restart = first});
  hash.appendTo(report);
  std::vector<ReplicaHash> replicas;
  for (const auto& [axes, pieces] : replicasAmong(tensors, mesh))
    replicas.emplace_back(pieces, Likeness{mesh, "a sharded argument of the model", axes, false, first})
        .appendTo(report);
  const std::vector<Shape> reports = Backlog::of(mesh).meet(report);
  lockstep::restart(mesh);
  const auto differs = [&](size_t k) {
    return std::ranges::any_of(reports, [&](const Shape& other) { return other[k] != report[k]; });
  };
  SharedRandom::noteSeeds(mesh, differs(kSeeds));
  const std::optional<std::string> ranks = hash.unlike(reports);
  for (const ReplicaHash& replica : replicas)
    if (const auto twins = replica.unlike(reports))
      refuse("a sharded argument of the model differs between ranks ", *twins,
             ", which hold replicas of it. Give sw.shard the same tensor on all ranks, or join each rank's "
             "own batch with sw.from_local(batch, mesh, \"S0\").");
  Shape unlike;
  for (size_t k = 0; k < signals.size(); ++k) unlike.push_back(differs(kSignals + k) ? 1 : 0);
  return {ranks || differs(kForm), unlike};
}

bool differs(const Tensor& piece, const Mesh& mesh, unsigned axes, bool exact) {
  if (axes == 0) return false;
  ReplicaHash hash(piece.defined() ? at::TensorList(piece) : at::TensorList(),
                   {mesh, "a parameter", axes, exact, true});
  Shape report;
  hash.appendTo(report);
  return hash.unlike(fromAllRanks(report, mesh)).has_value();
}

// The position of the first parameter that the ranks have written to in unlike ways, or -1. Such a one stays
// spoiled until its replicas are equal again or, if it is split, until all ranks have overwritten it.
int64_t firstSpoiled(at::TensorList parameters, const std::string& name) {
  enum : uint8_t { kCount, kScalars, kFed, kFields };
  const traffic::Cause cause(kCallCause);
  const traffic::Diversion unlogged;
  const Mesh& mesh = Mesh::named(name);
  Shape report;
  for (const Tensor& parameter : parameters) {
    const Record::Edits& edits = valueOf(parameter).record().edits;
    report.insert(report.end(), {edits.count, std::llround(edits.scalars / kRoughShare), edits.fed ? 1 : 0});
  }
  const std::vector<Shape> reports = fromAllRanks(report, mesh);
  int64_t found = -1;
  for (size_t k = 0; k < parameters.size(); ++k) {
    const auto spread = [&](size_t field) {
      const auto [least, most] = std::ranges::minmax(
          reports | std::views::transform([&](const Shape& other) { return other[k * kFields + field]; }));
      return most - least;
    };
    const auto feeders =
        std::ranges::count(reports, 1, [&](const Shape& other) { return other[k * kFields + kFed]; });
    Record::Edits& edits = valueOf(parameters[k]).record().edits;
    const bool allFed = feeders == std::ssize(reports);
    const bool uneven = spread(kCount) > 0 || spread(kScalars) > 1 || (edits.spoiled && !allFed);
    const LayoutPtr layout = layoutOf(parameters[k]);
    const bool spoiled =
        (layout->hasSplit() && (uneven || (allFed && differs(edits.source, mesh, ~0U, false)))) ||
        ((uneven || feeders > 0) &&
         differs(pieceOf(parameters[k]), mesh, replicatedAxes(*layout), uneven || !allFed));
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

// Whether the program may differentiate this in a way of its own, which the model's call has not compared.
bool isModelsOutput(const Tensor& tensor) {
  return isSharded(tensor) && valueOf(tensor).record().provenance.isOfModel() && !SharedRandom::isOpen() &&
         !isRecording() && !inBackward() && !isVirtual(valueOf(tensor).lastLayout()->mesh());
}

void compareGradient(const Tensor& gradient, const Tensor& output) {
  if (!isModelsOutput(output)) return;
  Value& value = valueOf(output);
  requireAlike({gradient},
               {.mesh = value.lastLayout()->mesh(),
                .name = "the gradient that was passed to backward",
                .site = value.record().provenance.source},
               "A plain tensor counts as replicated. If each rank has its own part, join those with "
               "sw.from_local; otherwise pass the same on all ranks.");
}

void finishComparisons(const std::string& step) {
  const traffic::Cause cause(step.c_str());
  const traffic::Diversion unlogged;
  Backlog::finishAll();
}

}  // namespace

void noteEdit(Value& value, const Tensor& source, double scalars) {
  Record& parameter = value.record();
  const Mesh& mesh = value.lastLayout()->mesh();
  const bool fed = source.defined();
  ++parameter.edits.count;
  if (fed && value.root().lastLayout()->hasSplit())
    parameter.edits.source = ++parameter.edits.feedings <= kSampledEdits ? sampleOf(source) : Tensor();
  parameter.edits.scalars += scalars;
  parameter.edits.fed |= fed;
  const std::lock_guard lock(editsMutex);
  EditCounts& counts = (*editCounts)[&mesh];
  counts.all += 1 + static_cast<uint16_t>(std::llround(scalars / kRoughShare));
  counts.fed += fed ? 1 : 0;
}

void noteAccumulation(const Mesh& mesh, bool touched) {
  const std::lock_guard lock(editsMutex);
  (*editCounts)[&mesh].accumulations += touched ? 2 : 1;
}

void watchRawEdits(const Tensor& tensor) {
  if (!isSharded(tensor) || valueOf(tensor).record().weight != Weight::Parameter) return;
  Value& root = valueOf(tensor).root();
  const std::lock_guard lock(editsMutex);
  (*editCounts)[&root.lastLayout()->mesh()].handedOut.try_emplace(&root, share(root),
                                                                  root.record().rawStamp());
}

Tensor comparingGradient(Tensor plain, const Tensor& source, bool isWhole) {
  if (!plain.requires_grad() || !isModelsOutput(source)) return plain;
  const Layout& layout = *valueOf(source).lastLayout();
  const unsigned axes = isWhole ? ~0U : replicatedAxes(layout);
  if (axes == 0) return plain;
  const char* name =
      isWhole ? "the gradient of what sw.full returned" : "the gradient of what sw.local returned";
  const Likeness likeness{
      .mesh = layout.mesh(), .name = name, .axes = axes, .site = valueOf(source).record().provenance.source};
  plain.register_hook([likeness](const Tensor& gradient) {
    if (gradient.defined())
      requireAlike({gradient}, likeness,
                   "Ranks with the same output must compute the same loss. If each has its own labels, join "
                   "them with sw.from_local(labels, mesh, \"S0\"), and leave the output sharded.");
  });
  return plain;
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative("begin_model(str mesh) -> ()"),
        [](const std::string& mesh) { Provenance::restartParameters(Mesh::named(mesh)); });
  m.def(conservative("edits_on(str mesh) -> int[]"), editsOn);
  m.def(
      conservative(
          "compare_call(str mesh, Tensor[] tensors, str facts, int[] signals, bool first) -> (bool, int[])"),
      compareModelCall);
  m.def(conservative("first_spoiled(Tensor[] parameters, str mesh) -> int"), firstSpoiled);
  m.def(conservative("take_first_ranks(Tensor parameter, str mesh) -> ()"), takeFirstRanks);
  m.def(conservative("compare_gradient(Tensor gradient, Tensor output) -> ()"), compareGradient);
  m.def(conservative("finish_comparisons(str step) -> ()"), finishComparisons);
  m.def(conservative("finish_comparisons_at_exit() -> ()"), Backlog::finishAtExit);
}

}  // namespace shardwright
