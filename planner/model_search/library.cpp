// What the Python layer calls to make, read and write plans. A plan travels as its JSON text.
#include <torch/library.h>

#include "planner/layer_search/model/model.h"
#include "planner/model_search/capture.h"
#include "planner/model_search/layer_profile.h"
#include "planner/model_search/operators.h"
#include "planner/model_search/planning.h"
#include "support/files.h"

namespace shardwright::model_search {
namespace {

using planner::Json;
using CapturePtr = c10::intrusive_ptr<Capture>;
using MaybeText = std::optional<std::string>;

ModelPlan parsed(const std::string& text) { return modelPlanFromJson(Json::parse(text, "the plan")); }

std::vector<ModelPlan::Axis> namedAxes(const std::vector<std::string>& names, const Shape& sizes) {
  std::vector<ModelPlan::Axis> mesh;
  mesh.reserve(names.size());
  for (size_t a = 0; a < names.size(); ++a)
    mesh.push_back({names[a], requireWithin(sizes.at(a), 1, planner::kMostRanks, "the size of an axis")});
  return mesh;
}

void matchPlan(const std::string& text, const std::vector<std::string>& axisNames, const Shape& axisSizes,
               const std::vector<std::string>& names, const std::vector<Shape>& shapes) {
  std::vector<ModelPlan::Entry> parameters;
  parameters.reserve(names.size());
  for (size_t p = 0; p < names.size(); ++p) parameters.push_back({names[p], shapes.at(p)});
  requireMatch(parsed(text), namedAxes(axisNames, axisSizes), parameters);
}

std::string importFile(const CapturePtr& capture, const std::string& path, std::optional<int64_t> ranks,
                       bool sequenceParallel) {
  const int count = ranks ? requireWithin(*ranks, 1, planner::kMostRanks, "ranks") : 0;
  return toJson(importPlan(capture->step(), Json::read(path), count, sequenceParallel)).dump();
}

std::tuple<MaybeText, MaybeText, double> searchPlan(
    const CapturePtr& capture, int64_t ranks, const std::vector<std::string>& axes, const Shape& sizes,
    const MaybeText& pipelineAxis, const std::vector<MaybeText>& pinned, const std::vector<MaybeText>& inputs,
    const c10::List<bool>& cutInputs, int64_t microBatches, const std::string& scheduleName,
    std::optional<double> memory, std::optional<double> parameterMemory, std::optional<bool> recompute,
    std::optional<bool> keepGathered, int64_t optimizerStates, bool masterWeights, const MaybeText& profile,
    const MaybeText& preset, std::optional<int64_t> deviceMemory, bool enumerate, bool offload) {
  const auto [schedule, zeroBubble] =
      scheduleAt(planner::chooseWord(scheduleName, kPlanSchedules, "schedule"));
  const planner::Optimizer optimizer{
      requireWithin(optimizerStates, 0, planner::kMostOptimizerStates, "optimizer_states"), masterWeights};
  const SearchAnswer answer =
      planStep(capture->step(), {ranks, namedAxes(axes, sizes), pipelineAxis, pinned, inputs, cutInputs.vec(),
                                 microBatches, schedule, zeroBubble, memory, parameterMemory, recompute,
                                 keepGathered, optimizer, profile, preset, deviceMemory, enumerate, offload});
  return {answer.plan ? MaybeText(toJson(*answer.plan).dump()) : std::nullopt, answer.refusal, answer.excess};
}

std::string profileOfCapture(const CapturePtr& capture, const std::vector<std::string>& blocks,
                             const std::vector<std::string>& classes, int64_t batch) {
  BlockClasses classOf;
  for (size_t b = 0; b < blocks.size(); ++b) classOf[blocks[b]] = classes.at(b);
  return modelToJson(profileLayers(capture->step(), classOf, batch)).dump();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.class_<Capture>("Capture")
      .def(torch::init<>())
      .def("add_parameter", &Capture::addParameter)
      .def("add_input", &Capture::addInput)
      .def("enter_block", &Capture::enterBlock)
      .def("leave_block", &Capture::leaveBlock)
      .def("record", &Capture::record);
  m.def(
      "search_plan(__torch__.torch.classes.shardwright.Capture capture, *, int ranks, str[] axes, "
      "int[] sizes, str? pipeline_axis, str?[] pinned, str?[] inputs, bool[] cut_inputs, "
      "int micro_batches=1, str schedule='1f1b', float? memory=None, float? parameter_memory=None, "
      "bool? recompute=None, bool? keep_gathered=None, int optimizer_states=2, bool master_weights=False, "
      "str? profile=None, str? preset=None, int? device_memory=None, bool enumerate=True, "
      "bool offload=False) "
      "-> (str? plan, str? refusal, float excess)",
      searchPlan);
  m.def(
      "import_plan(__torch__.torch.classes.shardwright.Capture capture, str path, int? ranks, "
      "bool sequence_parallel) -> str",
      importFile);
  m.def(
      "profile_layers(__torch__.torch.classes.shardwright.Capture capture, str[] blocks, str[] classes, "
      "int batch) -> str",
      profileOfCapture);
  m.def("efforts_of_calls(__torch__.torch.classes.shardwright.Capture capture) -> str",
        [](const CapturePtr& capture) { return effortsOfCalls(capture->step()).dump(); });
  m.def("read_plan(str path) -> str",
        [](const std::string& path) { return toJson(modelPlanFromJson(Json::read(path))).dump(); });
  m.def("check_plan(str plan) -> str", [](const std::string& text) { return toJson(parsed(text)).dump(); });
  m.def("plan_table(str plan) -> str", [](const std::string& text) { return table(parsed(text)); });
  m.def("match_plan(str plan, str[] axes, int[] sizes, str[] names, int[][] shapes) -> ()", matchPlan);
  m.def("write_plan(str plan, str path) -> ()",
        [](const std::string& text, const std::string& path) { planner::writeAtomically(path, text); });
}

}  // namespace shardwright::model_search
