#include "planner/model_search/model_plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "planner/common/file_kind.h"
#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"

namespace shardwright::model_search {
namespace {

using planner::fail;
using planner::Json;

constexpr std::array<std::string_view, 4> kHomeNames{"block", "first", "last", "all"};
constexpr std::array<std::pair<std::string_view, double Prediction::*>, 7> kPredictionKeys{{
    {"step_seconds", &Prediction::seconds},
    {"traffic_bytes", &Prediction::traffic},
    {"peak_bytes", &Prediction::peak},
    {"parameter_bytes", &Prediction::parameters},
    {"gradient_bytes", &Prediction::gradients},
    {"optimizer_bytes", &Prediction::optimizer},
    {"activation_bytes", &Prediction::activations},
}};

Json entryToJson(const ModelPlan::Entry& entry) {
  Json json = Json::object(
      {{"name", entry.name}, {"shape", Json::list(entry.shape)}, {"placements", entry.placements}});
  if (entry.keepGathered) json.set("keep_gathered", true);
  if (entry.home != Home::Block) json.set("stage", kHomeNames.at(static_cast<size_t>(entry.home)));
  return json;
}

// A misspelt key would otherwise change the plan in silence.
void requireKnownKeys(const Json& json, std::initializer_list<std::string_view> keys) {
  for (const Json& member : json.members())
    planner::chooseWord(member.key(), {keys.begin(), keys.size()}, member.where());
  for (const Json& member : json.members())
    if (std::ranges::count(keys, planner::lower(planner::trim(member.key()))) == 0)
      fail(member.where(), " is unknown. Spell it as docs/reference/plans.md does.");
}

std::string readPlacements(const Json& json, const Mesh& mesh, const Shape& shape, bool mayStore) {
  std::string words = json.text();
  std::erase_if(words, [](unsigned char c) { return std::isspace(c) != 0; });
  for (char& c : words) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  try {
    for (const Word& word : parseWords(words, mesh, std::ssize(shape))) {
      if (word.kind == Placement::Kind::Pending || (word.stored && !mayStore))
        json.reject(mayStore ? "placements made of R, S and F" : "placements made of R and S");
    }
  } catch (const Refusal& error) {
    fail(json.where(), ": ",
         std::string_view(error.what()).substr(std::string_view("[shardwright] ").size()));
  }
  return words;
}

std::string readName(const Json& item, std::set<std::string>& seen) {
  const Json& name = item.at("name");
  if (!seen.insert(name.text()).second) name.reject("a name that no earlier entry has");
  return name.text();
}

std::vector<ModelPlan::Entry> readEntries(const Json& list, const Mesh& mesh, bool areParameters) {
  std::vector<ModelPlan::Entry> entries;
  std::set<std::string> seen;
  for (const Json& item : list.items()) {
    requireKnownKeys(item, {"name", "shape", "placements", "keep_gathered", "stage"});
    ModelPlan::Entry& entry = entries.emplace_back(ModelPlan::Entry{readName(item, seen)});
    for (const Json& size : item.at("shape").items())
      entry.shape.push_back(size.integer(0, int64_t{1} << 48));
    entry.placements = readPlacements(item.at("placements"), mesh, entry.shape, areParameters);
    entry.keepGathered =
        item.flagOr("keep_gathered", false) && entry.placements.find('F') != std::string::npos;
    if (const Json* home = item.find("stage")) entry.home = home->word<Home>(kHomeNames);
  }
  return entries;
}

void readBlocks(const Json& list, const Mesh& mesh, ModelPlan& plan) {
  constexpr size_t kAnyDims = 16;
  std::set<std::string> seen;
  for (const Json& item : list.items()) {
    requireKnownKeys(item, {"name", "stage", "recompute", "input"});
    ModelPlan::Block block{readName(item, seen), plan.blocks.empty() ? 0 : plan.blocks.back().stage};
    if (const Json* stage = item.find("stage")) {
      const bool mayRise = !plan.blocks.empty() && plan.pipelineRanks() > 1;
      block.stage = static_cast<int>(stage->integer(block.stage, block.stage + (mayRise ? 1 : 0)));
    }
    block.recompute = item.flagOr("recompute", false);
    if (const Json* input = item.find("input"))
      block.input = readPlacements(*input, mesh, Shape(kAnyDims), false);
    plan.blocks.push_back(std::move(block));
  }
}

void checkStages(const Json& json, const ModelPlan& plan) {
  const int stages = plan.blocks.empty() ? 1 : plan.blocks.back().stage + 1, ranks = plan.pipelineRanks();
  const bool interleaved = plan.schedule == planner::Schedule::kInterleaved;
  if (plan.zeroBubble == ZeroBubble::V && ranks > 1 && stages != 2 * ranks)
    fail(json.file(), ": the blocks form ", stages, " stages, but zero_bubble_v needs ", 2 * ranks,
         ". Give each rank two stages, or choose another schedule.");
  if (interleaved ? stages % ranks != 0 : stages != ranks)
    fail(json.file(), ": the blocks form ", stages, " stages, but the pipeline has ", ranks,
         " ranks. Give each rank one stage, or equally many under the interleaved schedule.");
  if (stages > ranks && plan.zeroBubble == ZeroBubble::None && plan.microBatches % ranks != 0)
    fail(json.file(), ": the interleaved schedule needs a multiple of ", ranks, " micro-batches, not ",
         plan.microBatches, ". Change 'micro_batches'.");
}

std::string meshText(const std::vector<ModelPlan::Axis>& mesh) {
  const auto text = [](const auto& axis) {
    return planner::cat(planner::printable(axis.name), "=", axis.size);
  };
  return planner::join(planner::mapped(mesh, text), ",");
}

}  // namespace

std::pair<planner::Schedule, ZeroBubble> scheduleAt(size_t position) {
  const size_t own = std::min(position, static_cast<size_t>(planner::Schedule::kInterleaved));
  return {static_cast<planner::Schedule>(own), static_cast<ZeroBubble>(position - own)};
}

int rankOfStage(int stage, int ranks, ZeroBubble zeroBubble) {
  return zeroBubble == ZeroBubble::V && stage >= ranks ? 2 * ranks - 1 - stage : stage % ranks;
}

std::string_view ModelPlan::scheduleName() const {
  return kPlanSchedules.at(static_cast<size_t>(schedule) + static_cast<size_t>(zeroBubble));
}

std::vector<ModelPlan::Axis> ModelPlan::stageAxes() const {
  std::vector<Axis> axes = mesh;
  std::erase_if(axes, [&](const Axis& axis) { return axis.name == pipelineAxis; });
  return axes.empty() ? std::vector<Axis>{{"stage", 1}} : axes;
}

int ModelPlan::pipelineRanks() const {
  const auto axis = std::ranges::find(mesh, pipelineAxis, &Axis::name);
  return axis == mesh.end() ? 1 : axis->size;
}

Json toJson(const ModelPlan& plan) {
  Json mesh = Json::list(), blocks = Json::list();
  for (const auto& [name, size] : plan.mesh) mesh.push(Json::object({{"name", name}, {"size", size}}));
  for (const ModelPlan::Block& block : plan.blocks) {
    Json json = Json::object({{"name", block.name}, {"stage", block.stage}, {"recompute", block.recompute}});
    if (!block.input.empty()) json.set("input", block.input);
    blocks.push(json);
  }
  Json json = planner::startFile(planner::FileKind::kModelPlan, {{"mesh", mesh}});
  json.set("pipeline_axis", plan.pipelineAxis.empty() ? Json() : Json(plan.pipelineAxis));
  json.set("micro_batches", plan.microBatches);
  json.set("schedule", plan.scheduleName());
  if (!plan.offload.empty()) json.set("offload", Json::list(plan.offload));
  json.set("inputs", Json::list(plan.inputs, entryToJson)).set("blocks", blocks);
  json.set("parameters", Json::list(plan.parameters, entryToJson));
  if (plan.predicted) {
    Json figures = Json::object();
    for (const auto& [key, field] : kPredictionKeys) figures.set(key, (*plan.predicted).*field);
    json.set("predicted", figures);
  }
  return json;
}

ModelPlan modelPlanFromJson(const Json& json) {
  planner::requireFormat(json, planner::FileKind::kModelPlan);
  requireKnownKeys(json, {"format", "version", "mesh", "pipeline_axis", "micro_batches", "schedule", "inputs",
                          "blocks", "parameters", "predicted", "offload"});
  ModelPlan plan;
  std::set<std::string> seen;
  for (const Json& axis : json.at("mesh").items())
    plan.mesh.push_back({readName(axis, seen), axis.at("size").count(planner::kMostRanks)});
  if (plan.mesh.empty() || plan.mesh.size() > Mesh::kMaxAxes) json.at("mesh").reject("1 to 8 axes");
  if (const Json* axis = json.find("pipeline_axis")) {
    if (!seen.contains(axis->text())) axis->reject("the name of an axis of the mesh");
    plan.pipelineAxis = axis->text();
  }
  plan.microBatches = json.countOr("micro_batches", planner::kMostBatch, 1);
  if (const Json* schedule = json.find("schedule"))
    std::tie(plan.schedule, plan.zeroBubble) = scheduleAt(schedule->word<size_t>(kPlanSchedules));
  if (const Json* offload = json.find("offload"))
    for (const Json& item : offload->items())
      plan.offload.emplace_back(kOffloadNames.at(item.word<size_t>(kOffloadNames)));

  Mesh mesh{meshText(plan.stageAxes())};
  for (const auto& [name, size] : plan.stageAxes()) mesh.axes.push_back({name, size});
  if (const Json* inputs = json.find("inputs")) plan.inputs = readEntries(*inputs, mesh, false);
  if (const Json* blocks = json.find("blocks")) readBlocks(*blocks, mesh, plan);
  plan.parameters = readEntries(json.at("parameters"), mesh, true);
  checkStages(json, plan);
  if (const Json* figures = json.find("predicted")) {
    plan.predicted = Prediction{};
    for (const auto& [key, field] : kPredictionKeys)
      (*plan.predicted).*field = figures->at(key).nonNegative();
  }
  return plan;
}

void requireMatch(const ModelPlan& plan, const std::vector<ModelPlan::Axis>& mesh,
                  const std::vector<ModelPlan::Entry>& parameters) {
  if (plan.mesh != mesh)
    fail("the plan was made for the mesh ", meshText(plan.mesh), ", but this one is ", meshText(mesh),
         ". Use plan.make_mesh(), or plan again on this mesh.");
  constexpr std::string_view kRemedy = ". Plan again for this model.";
  std::map<std::string, const ModelPlan::Entry*> planned;
  for (const ModelPlan::Entry& entry : plan.parameters) planned[entry.name] = &entry;
  for (const ModelPlan::Entry& own : parameters) {
    const auto entry = planned.extract(own.name);
    if (!entry) fail("the plan was made for another model: it lacks ", planner::printable(own.name), kRemedy);
    if (entry.mapped()->shape != own.shape)
      fail("the plan was made for another model: ", planner::printable(own.name), " is ",
           shapeText(entry.mapped()->shape), " there, but ", shapeText(own.shape), " here", kRemedy);
  }
  for (const ModelPlan::Entry& entry : plan.parameters)
    if (planned.contains(entry.name))
      fail("the plan was made for another model: this one lacks ", planner::printable(entry.name), kRemedy);
}

}  // namespace shardwright::model_search
