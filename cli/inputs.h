#pragma once

// Turns a file and options into a cost model, for `search` and `estimate`.

#include <memory>
#include <optional>
#include <string>

#include "cli/options.h"
#include "planner/common/hardware.h"
#include "planner/layer_search/model/model.h"
#include "planner/layer_search/search.h"

namespace shardwright::cli {

enum class PlanFormat { kShardwright, kGalvatron };
inline constexpr std::array<std::string_view, 2> kFormatNames{"shardwright", "galvatron"};

struct Inputs {
  std::unique_ptr<planner::CostModel> model;
  std::string summary;  // lines that say what was read and assumed
  int ranks = 0;
  std::optional<double> parameters;
  PlanFormat format = PlanFormat::kShardwright;
  planner::Sharding defaultSharding = planner::Sharding::kZero2;
  bool sequenceParallel = true;
};

// The options that describe the model and the hardware, then `more`.
std::vector<OptionSpec> inputOptions(const std::vector<OptionSpec>& more);

// A folder stands for the config.json in it.
planner::Json readOperand(const std::string& path);

// Reads a `transformers` config, a model profile or a Galvatron problem. `ranks` stands in for --gpus.
Inputs readInputs(const planner::Json& json, Options& options, std::optional<int> ranks = std::nullopt);

// From --hardware or --gpu, or else from `named`; with --memory applied.
planner::Hardware readHardware(Options& options, const planner::Json* named = nullptr);

void applyOptimizer(Options& options, planner::Optimizer& optimizer);

// The lines on the model, its parameters' states and the hardware.
std::string summarizeTraining(const planner::Model& model, const planner::Hardware& hardware, int ranks);

}  // namespace shardwright::cli
