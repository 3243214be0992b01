// A plan for one model on one mesh, and its file. docs/reference/plans.md describes the keys.
#pragma once

#include <optional>

#include "planner/common/basics.h"
#include "planner/common/pipeline.h"

namespace shardwright::model_search {

/// The pipeline stage that holds a parameter.
enum class Home : uint8_t { Block, First, Last, All };

/// A zero-bubble schedule leaves the weights' gradients for when a rank would wait. It refines the
/// interleaved one. Under `V` each rank has two stages, and the second half of them runs back along the
/// ranks.
enum class ZeroBubble : uint8_t { None, Looped, V };

/// The planner's own schedules, and then those without bubbles.
inline constexpr std::array<std::string_view, 5> kPlanSchedules{"gpipe", "1f1b", "interleaved", "zero_bubble",
                                                                "zero_bubble_v"};
std::pair<planner::Schedule, ZeroBubble> scheduleAt(size_t position);
/// The coordinate on the pipeline's axis at which a stage runs.
int rankOfStage(int stage, int ranks, ZeroBubble zeroBubble);

/// What a plan may keep in host memory.
inline constexpr std::array<std::string_view, 3> kOffloadNames{"optimizer", "parameters", "activations"};

struct Prediction {
  double seconds = 0;
  /// The rest is in bytes, on the rank with the highest peak. `activations` is what the others leave of it.
  double traffic = 0, peak = 0, parameters = 0, gradients = 0, optimizer = 0, activations = 0;
};

struct ModelPlan {
  struct Axis {
    std::string name;
    int size = 1;
    bool operator==(const Axis&) const = default;
  };
  /// Placements have a word for each axis but the pipeline's.
  struct Entry {
    std::string name;
    std::vector<int64_t> shape;
    std::string placements;
    bool keepGathered = false;
    Home home = Home::Block;
  };
  struct Block {
    std::string name;
    int stage = 0;
    bool recompute = false;
    /// If not empty, the block's first tensor argument is moved to these placements.
    std::string input;
  };

  std::vector<Axis> mesh;
  /// Empty without a pipeline.
  std::string pipelineAxis;
  int microBatches = 1;
  planner::Schedule schedule = planner::Schedule::kOneFOneB;
  ZeroBubble zeroBubble = ZeroBubble::None;
  std::vector<Entry> inputs, parameters;
  std::vector<Block> blocks;
  std::optional<Prediction> predicted;
  /// Some of kOffloadNames.
  std::vector<std::string> offload;

  /// The mesh without the pipeline's axis; one axis of size 1 if that leaves none.
  std::vector<Axis> stageAxes() const;
  int pipelineRanks() const;
  std::string_view scheduleName() const;
};

planner::Json toJson(const ModelPlan& plan);
/// Throws, naming the key, unless the plan is well formed.
ModelPlan modelPlanFromJson(const planner::Json& json);
/// Throws, naming the first difference, unless the plan was made for this mesh and these parameters.
void requireMatch(const ModelPlan& plan, const std::vector<ModelPlan::Axis>& mesh,
                  const std::vector<ModelPlan::Entry>& parameters);
std::string table(const ModelPlan& plan);
/// Such as "1.2 GiB of parameters, ...".
std::string memoryParts(const Prediction& prediction);

}  // namespace shardwright::model_search
