// What the Python layer calls to make, read and write plans. A plan travels as its JSON text.
#include <torch/library.h>

#include "planner/layer_search/layer_plan_file.h"
#include "planner/layer_search/model/model_file.h"
#include "planner/model_search/capture.h"
#include "planner/model_search/layer_profile.h"
#include "planner/model_search/planning.h"
#include "support/files.h"

namespace shardwright::model_search {
namespace {

using planner::Json;
using CapturePtr = c10::intrusive_ptr<Capture>;

ModelPlan parsed(const std::string& text) { return modelPlanFromJson(Json::parse(text, "the plan")); }

void matchPlan(const std::string& text, const std::vector<std::string>& axisNames, const Shape& axisSizes,
               const std::vector<std::string>& names, const std::vector<Shape>& shapes) {
  std::vector<ModelPlan::Axis> mesh;
  mesh.reserve(axisNames.size());
  for (size_t a = 0; a < axisNames.size(); ++a)
    mesh.push_back({axisNames[a], static_cast<int>(axisSizes.at(a))});
  std::vector<ModelPlan::Entry> parameters;
  parameters.reserve(names.size());
  for (size_t p = 0; p < names.size(); ++p) parameters.push_back({names[p], shapes.at(p)});
  requireMatch(parsed(text), mesh, parameters);
}

std::string importPlan(const CapturePtr& capture, const std::string& path, int64_t ranks,
                       bool sequenceParallel) {
  const planner::LayerPlan layered =
      planner::planFromJson(Json::read(path), static_cast<int>(ranks), sequenceParallel);
  return toJson(applyLayered(capture->step(), layered)).dump();
}

std::string profileOfCapture(const CapturePtr& capture, const BlockClasses& classes, int64_t batch) {
  return modelToJson(profileLayers(capture->step(), classes, batch)).dump();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.class_<Capture>("Capture")
      .def(torch::init<>())
      .def("add_parameter", &Capture::addParameter)
      .def("add_input", &Capture::addInput)
      .def("enter_block", &Capture::enterBlock)
      .def("leave_block", &Capture::leaveBlock)
      .def("record", &Capture::record)
      .def("profile_layers", profileOfCapture)
      .def("import_plan", &importPlan)
      .def("plan", [](const CapturePtr& capture, const std::string& options) {
        return planStep(capture->step(), Json::parse(options, "sw.plan")).dump();
      });
  m.def("read_plan(str path) -> str",
        [](const std::string& path) { return toJson(modelPlanFromJson(Json::read(path))).dump(); });
  m.def("check_plan(str plan) -> str", [](const std::string& text) { return toJson(parsed(text)).dump(); });
  m.def("plan_table(str plan) -> str", [](const std::string& text) { return table(parsed(text)); });
  m.def("match_plan(str plan, str[] axes, int[] sizes, str[] names, int[][] shapes) -> ()", matchPlan);
  m.def("write_plan(str plan, str path) -> ()",
        [](const std::string& text, const std::string& path) { planner::writeAtomically(path, text); });
}

}  // namespace shardwright::model_search
