#pragma once

// Minimises Galvatron's step time once the frame, the embedding and the buffer are fixed. Its score ignores
// the order of layers, so a stage is a count for each strategy.

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "planner/galvatron/formulas.h"
#include "planner/layer_search/stage.h"

namespace shardwright::planner::galvatron {

struct Option {
  StageTime time;
  int64_t mb = 0;
  int id = 0;
};

// The options of one stage's layers, with bounds on any weighted sum of their two times.
class StageOptions {
 public:
  explicit StageOptions(std::vector<Option> options) : options_(std::move(options)) {}
  const std::vector<Option>& all() const { return options_; }
  // Ids are positions in all().
  Menu menu(double workWeight, double syncWeight) const;
  const Relaxation& relaxation(double workWeight, double syncWeight);

 private:
  std::vector<Option> options_;
  std::map<std::pair<double, double>, Relaxation> relaxations_;
};

struct Stage {
  StageOptions* options = nullptr;
  int layers = 0;
  int64_t budgetMb = 0;  // for the layers
  StageTime embedding;
};

struct PipelineSolution {
  std::optional<double> ms;  // none if nothing beats the limit
  std::vector<int> ids;      // for each layer
  bool proven = true;
};

double pipelineBound(const Frame& frame, std::span<const Stage> stages);
PipelineSolution solvePipeline(const Frame& frame, std::span<const Stage> stages, double limitMs);

}  // namespace shardwright::planner::galvatron
