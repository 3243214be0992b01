#pragma once

// Galvatron's score ignores the order of layers, so a stage is a count for each strategy. Finding the counts
// is an integer program with a handful of rows, whose size does not depend on the number of layers.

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
  const Relaxation& relaxation(double workWeight, double syncWeight);
  // Positions of two options, perhaps equal, that no stage needs together: another two do the same work with
  // no more sync or memory. ZeRO-3 and recomputation cost the same on one layer as on two, so there are many.
  const std::vector<std::pair<int, int>>& needlessPairs();

 private:
  std::vector<Option> options_;
  std::map<std::pair<double, double>, Relaxation> relaxations_;
  std::optional<std::vector<std::pair<int, int>>> needless_;
};

struct Stage {
  StageOptions* options = nullptr;
  int layers = 0;
  int64_t budgetMb = 0;  // for the layers
  StageTime embedding;
};

// A condition on a stage's times.
struct TimeLimit {
  double workWeight = 0;
  double syncWeight = 0;
  double cap = 0;
  bool allows(StageTime time) const { return workWeight * time.work + syncWeight * time.sync <= cap; }
};

struct Mix {
  StageTime time;           // with the embedding's
  std::vector<int> counts;  // of layers, for each option
};

struct ExtremeMix {
  Mix mix;
  double bound = 0;  // no allowed mix has work beyond this
};

enum class Extreme { kLeastWork, kMostWork };

// Nothing if no mix fits the budget and the limits. Where a limit cuts off the extreme itself, the closest
// mix is a subset sum. The result may then stop short of it, and only `bound` is certain.
std::optional<ExtremeMix> findMix(const Stage& stage, std::span<const TimeLimit> limits, Extreme wanted);

}  // namespace shardwright::planner::galvatron
