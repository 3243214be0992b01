#include "planner/model_search/planning.h"

#include "planner/common/hardware.h"
#include "planner/layer_search/layer_plan.h"
#include "planner/model_search/search.h"

namespace shardwright::model_search {
namespace {

// Layouts list a run for each rank of an axis.
constexpr int kMostPlannedRanks = 4096;

struct MeshChoice {
  std::vector<ModelPlan::Axis> axes;
  std::string pipelineAxis;
  /// The stages on each rank of that axis.
  int interleave = 1;

  int pipelineRanks() const { return ModelPlan{axes, pipelineAxis}.pipelineRanks(); }
};

planner::Hardware hardwareFor(const SearchOptions& options, int ranks) {
  planner::Hardware hardware =
      options.profile  ? planner::hardwareFromJson(planner::Json::read(*options.profile))
      : options.preset ? planner::preset(*options.preset, "hardware, which names no file,")
                       : planner::genericHost();
  hardware.memoryBytes = options.deviceMemory.value_or(hardware.memoryBytes);
  return hardware.forRanks(ranks);
}

double limitOf(std::optional<double> limit, std::string_view name, double otherwise) {
  if (limit && (std::isnan(*limit) || *limit <= 0))
    planner::fail(name, " is ", *limit, ". Pass a positive number of bytes.");
  return limit.value_or(otherwise);
}

// Over all trained parameters, whose types may differ.
double optimizerShare(const Structure& structure, const planner::Optimizer& optimizer) {
  double states = 0, gradients = 0;
  for (size_t p = 0; p < structure.trained.size(); ++p) {
    const TensorFacts& facts = structure.step.tensors[structure.step.parameters[p].tensor];
    const double count = structure.trained[p] ? static_cast<double>(product(facts.shape)) : 0;
    const planner::ParameterBytes each = optimizer.bytesFor(static_cast<double>(facts.elementBytes()));
    states += count * each.optimizer;
    gradients += count * each.gradient;
  }
  return gradients > 0 ? states / gradients : 0;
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

// How many stages the schedule may give each of these ranks, the fewest first.
std::vector<int> interleavesFor(const SearchOptions& options, int ranks) {
  if (ranks == 1 || options.schedule != planner::Schedule::kInterleaved) return {1};
  if (options.zeroBubble == ZeroBubble::V) return {2};
  // The interleaved schedule runs in rounds of one micro-batch for each rank.
  if (options.zeroBubble == ZeroBubble::None) return {options.microBatches % ranks == 0 ? 2 : 1};
  return {1, 2};
}

[[noreturn]] void refuseToCut(const Structure& structure, const MeshChoice& mesh, int stages, int64_t most) {
  std::vector<std::string> blocks;
  for (const Segment& segment : structure.step.segments)
    if (!segment.block.empty()) blocks.push_back(planner::printable(segment.block));
  const std::string cause =
      !structure.obstacle.empty() ? structure.obstacle
      : blocks.empty()     ? "its forward calls no repeated blocks, such as the entries of a ModuleList"
      : blocks.size() == 1 ? planner::cat(blocks[0], " is its only block")
                           : planner::cat("its only blocks are ", blocks.front(), " to ", blocks.back());
  planner::fail("the axis '", mesh.pipelineAxis, "' asks for ", stages, " pipeline stages",
                stages > mesh.pipelineRanks() ? " under this schedule" : "",
                ", but the model can be cut into ", most, ", because ", cause,
                ". Change that, shorten the axis or give it another name.");
}

Found searchOn(const Structure& structure, const MeshChoice& mesh, Request request) {
  ModelPlan frame{mesh.axes, mesh.pipelineAxis};
  request.axes = frame.stageAxes();
  request.setting.pipeline.stages = frame.pipelineRanks();
  request.setting.pipeline.interleave = mesh.interleave;
  if (planner::Schedule& own = request.setting.pipeline.schedule;
      own == planner::Schedule::kInterleaved && mesh.interleave == 1 &&
      request.setting.zeroBubble == ZeroBubble::None)
    own = planner::Schedule::kOneFOneB;
  int stride = 1;
  for (auto axis = mesh.axes.rbegin(); axis != mesh.axes.rend(); stride *= axis++->size) {
    if (axis->name == mesh.pipelineAxis) {
      request.setting.pipelineGroup = {axis->size, stride};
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

int requireWithin(int64_t value, int least, int most, std::string_view name) {
  if (value < least || value > most)
    planner::fail(name, " is ", value, ". Pass a whole number from ", least, " to ", most, ".");
  return static_cast<int>(value);
}

SearchAnswer planStep(const Trace& step, const SearchOptions& options) {
  const int ranks = requireWithin(options.ranks, 1, kMostPlannedRanks, "the number of ranks");
  const int microBatches = requireWithin(options.microBatches, 1, planner::kMostBatch, "micro_batches");
  if (options.pinned.size() != step.parameters.size() || options.inputs.size() != step.inputs.size() ||
      options.cutInputs.size() != step.inputs.size())
    planner::fail("the search needs an entry for each of the step's ", step.parameters.size(),
                  " parameters and ", step.inputs.size(), " inputs.");
  const Structure structure(
      step, planner::mapped(options.pinned, [](const auto& words) { return words.value_or(""); }));
  const planner::Hardware hardware = hardwareFor(options, ranks);
  const double usable = hardware.memoryBytes > 0
                            ? static_cast<double>(hardware.memoryBytes - hardware.reservedBytes)
                            : INFINITY;
  const Setting setting{.pipeline = {.microBatches = microBatches, .schedule = options.schedule},
                        .zeroBubble = options.zeroBubble,
                        .memory = limitOf(options.memory, "memory", usable),
                        .parameterMemory = limitOf(options.parameterMemory, "parameter_memory", INFINITY),
                        .recompute = options.recompute,
                        .optimizerShare = optimizerShare(structure, options.optimizer)};
  Request request{.setting = setting,
                  .machine = {.hardware = hardware, .optimizer = options.optimizer},
                  .inputs = options.inputs,
                  .keepGathered = options.keepGathered};
  if (!options.enumerate) request.enumerateUpTo = 0;

  const auto mostStages = std::ranges::count(structure.canCut, true) + 1;
  std::vector<MeshChoice> frames{{options.mesh, options.pipelineAxis.value_or("")}}, meshes;
  if (options.mesh.empty()) {
    std::vector<int> stageCounts = planner::divisors(ranks);
    std::erase_if(stageCounts, [&](int stages) { return stages > microBatches; });
    frames = meshesOf(ranks, stageCounts, hardware.ranksPerNode);
  }
  for (const MeshChoice& frame : frames)
    for (const int interleave : interleavesFor(options, frame.pipelineRanks()))
      if (interleave * frame.pipelineRanks() <= mostStages)
        meshes.push_back({frame.axes, frame.pipelineAxis, interleave});
  if (meshes.empty()) {
    const int length = frames[0].pipelineRanks();
    refuseToCut(structure, frames[0], length * interleavesFor(options, length)[0], mostStages);
  }

  request.mostWork /= std::ssize(meshes);
  std::optional<Found> best;
  const auto rank = [](const Found& found) {
    return std::pair(found.timeline.excess, found.timeline.prediction.seconds);
  };
  for (size_t offloaded = 0; offloaded <= (options.mayOffload ? 2 : 0); ++offloaded) {
    if (best && best->timeline.excess == 0) break;
    request.setting.offloadsOptimizer = offloaded > 0;
    request.setting.offloadsParameters = offloaded > 1;
    if (offloaded > 1 && request.keepGathered.value_or(false)) break;
    if (offloaded > 1) request.keepGathered = false;
    for (const MeshChoice& mesh : meshes) {
      Found found = searchOn(structure, mesh, request);
      found.plan.offload.assign(kOffloadNames.begin(), kOffloadNames.begin() + offloaded);
      if (!best || rank(found) < rank(*best)) best = std::move(found);
    }
  }
  if (best->timeline.excess > 0) return {.refusal = refusal(*best, setting), .excess = best->timeline.excess};
  for (size_t k = 0; k < options.cutInputs.size(); ++k)
    if (Shape& shape = best->plan.inputs[k].shape; options.cutInputs[k] && !shape.empty())
      shape[0] *= microBatches;
  return {.plan = std::move(best->plan)};
}

}  // namespace shardwright::model_search
