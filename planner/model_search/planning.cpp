#include "planner/model_search/planning.h"

#include "planner/common/hardware_file.h"
#include "planner/model_search/search.h"
#include "support/error.h"
#include "support/text.h"

namespace shardwright::model_search {
namespace {

using planner::Json;

// Layouts list a run for each rank of an axis.
constexpr int kMostPlannedRanks = 4096;

struct MeshChoice {
  std::vector<ModelPlan::Axis> axes;
  std::string pipelineAxis;
};

Machine machineFor(const Json& options, int ranks) {
  Machine machine{genericHost(), true};
  if (const Json* file = options.find("profile")) {
    machine.hardware = planner::hardwareFromJson(Json::read(file->text()));
    machine.isHost = machine.hardware.name.ends_with("CPU");
  } else if (const Json* name = options.find("preset")) {
    machine = {planner::preset(name->text(), "hardware, which names no file,")};
  }
  if (const Json* bytes = options.find("device_memory"))
    machine.hardware.memoryBytes = bytes->integer(1, INT64_MAX / 2);
  machine.hardware = machine.hardware.forRanks(ranks);
  return machine;
}

double limitOf(const Json& options, std::string_view key, double otherwise) {
  const Json* limit = options.find(key);
  if (limit == nullptr) return otherwise;
  return limit->isText() ? static_cast<double>(planner::parseBytes(limit->text(), key)) : limit->positive();
}

std::optional<bool> flagOf(const Json& options, std::string_view key) {
  const Json* flag = options.find(key);
  return flag == nullptr ? std::nullopt : std::optional(flag->flag());
}

std::vector<std::string> textsOf(const Json& list) {
  std::vector<std::string> texts;
  for (const Json& item : list.items()) texts.push_back(item.text());
  return texts;
}

// Stages outermost, and innermost an axis that stays inside a node.
std::vector<MeshChoice> meshesOf(int ranks, const std::vector<int>& stageCounts, int ranksPerNode) {
  std::vector<MeshChoice> meshes;
  for (const int stages : stageCounts) {
    for (const int inner : planner::divisors(ranks / stages)) {
      const int outer = ranks / stages / inner;
      if (inner > std::min(ranksPerNode, 16) || (outer == 1 && inner > 1)) continue;
      MeshChoice& mesh = meshes.emplace_back(MeshChoice{{}, stages > 1 ? "pp" : ""});
      if (stages > 1) mesh.axes.push_back({"pp", stages});
      if (outer > 1 || stages == 1) mesh.axes.push_back({"dp", outer});
      if (inner > 1) mesh.axes.push_back({"tp", inner});
    }
  }
  return meshes;
}

Found searchOn(const Structure& structure, const MeshChoice& mesh, Request request) {
  ModelPlan frame{mesh.axes, mesh.pipelineAxis};
  request.axes = frame.stageAxes();
  request.setting.stages = frame.pipelineRanks();
  int stride = 1;
  for (auto axis = mesh.axes.rbegin(); axis != mesh.axes.rend(); stride *= axis++->size) {
    if (axis->name == mesh.pipelineAxis) {
      request.setting.pipeline = {axis->size, stride};
    } else {
      request.machine.groups.insert(request.machine.groups.begin(), {axis->size, stride});
    }
  }
  Found found = search(structure, request);
  found.plan.mesh = mesh.axes;
  found.plan.pipelineAxis = mesh.pipelineAxis;
  return found;
}

std::string refusal(const Found& found, const Setting& setting) {
  const Prediction& least = found.timeline.prediction;
  const auto needed = [](double bytes) {
    const auto whole = static_cast<int64_t>(std::ceil(bytes));
    return planner::cat(whole, " bytes (", planner::formatBytesUp(whole), ")");
  };
  if (least.peak <= setting.memory)
    return planner::cat(
        "no plan keeps a rank's parameters within ", planner::formatBytes(setting.parameterMemory),
        ". The least parameter_memory that would do is ", needed(found.timeline.mostParameters),
        ". Raise the limit, pin fewer parameters or use more ranks.");
  return planner::cat("no plan fits in ", planner::formatBytes(setting.memory),
                      " per rank. The least memory that would do is ", needed(least.peak), ": ",
                      memoryParts(least), ". Raise the limit, pass more micro_batches or use more ranks.");
}

}  // namespace

Json planStep(const Trace& step, const Json& options) {
  const int ranks = options.at("ranks").count(kMostPlannedRanks);
  const Structure structure(step, textsOf(options.at("pinned")));
  Request request{
      {}, {}, machineFor(options, ranks), textsOf(options.at("inputs")), flagOf(options, "keep_gathered")};
  const planner::Hardware& hardware = request.machine.hardware;
  Setting& setting = request.setting;
  setting.memory =
      limitOf(options, "memory",
              hardware.memoryBytes > 0 ? static_cast<double>(hardware.memoryBytes - hardware.reservedBytes)
                                       : INFINITY);
  setting.parameterMemory = limitOf(options, "parameter_memory", INFINITY);
  setting.microBatches = options.at("micro_batches").count(planner::kMostBatch);
  setting.schedule = static_cast<planner::Schedule>(
      options.at("schedule").word(std::span(planner::kScheduleNames).first(2)));
  setting.recompute = flagOf(options, "recompute");
  setting.optimizerStates = static_cast<int>(options.at("optimizer_states").integer(0, 16));
  if (!options.flagOr("enumerate", true)) request.enumerateUpTo = 0;

  const auto mostStages = std::ranges::count(structure.canCut, true) + 1;
  std::vector<MeshChoice> meshes;
  if (const Json* given = options.find("mesh")) {
    MeshChoice& mesh = meshes.emplace_back();
    for (const Json& axis : given->items())
      mesh.axes.push_back({axis.at("name").text(), axis.at("size").count(ranks)});
    if (const Json* name = options.find("pipeline_axis")) mesh.pipelineAxis = name->text();
    if (const int stages = ModelPlan{mesh.axes, mesh.pipelineAxis}.pipelineRanks(); stages > mostStages)
      planner::fail("the axis '", mesh.pipelineAxis, "' asks for ", stages,
                    " pipeline stages, but the model can be cut into ", mostStages,
                    ". A cut lies between two repeated blocks, where later code needs only the outputs of ",
                    "the first. Shorten the axis or give it another name.");
  } else {
    std::vector<int> stageCounts = planner::divisors(ranks);
    std::erase_if(stageCounts,
                  [&](int stages) { return stages > std::min<int64_t>(mostStages, setting.microBatches); });
    meshes = meshesOf(ranks, stageCounts, hardware.ranksPerNode);
  }

  request.mostWork /= std::ssize(meshes);
  std::optional<Found> best;
  const auto rank = [](const Found& found) {
    return std::pair(found.timeline.excess, found.timeline.prediction.seconds);
  };
  for (const MeshChoice& mesh : meshes)
    if (Found found = searchOn(structure, mesh, request); !best || rank(found) < rank(*best))
      best = std::move(found);
  if (best->timeline.excess > 0)
    return Json::object({{"refusal", refusal(*best, setting)}, {"excess", best->timeline.excess}});
  for (ModelPlan::Entry& input : best->plan.inputs)
    if (!input.shape.empty())
      input.shape[0] *= options.at("cut_inputs").items()[&input - best->plan.inputs.data()].flag()
                            ? setting.microBatches
                            : 1;
  return Json::object({{"plan", toJson(best->plan)}});
}

}  // namespace shardwright::model_search
