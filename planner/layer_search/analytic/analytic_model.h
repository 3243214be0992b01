#pragma once

#include <map>

#include "planner/layer_search/analytic/frame_search.h"

namespace shardwright::planner {

// The step time and memory of any plan. Throws if the plan was made for another model.
Estimate estimatePlan(const Model& model, const Hardware& cluster, const LayerPlan& plan);

// The default cost model: docs/internals/cost-model.md gives its terms.
class AnalyticModel : public CostModel {
 public:
  AnalyticModel(Model model, const Hardware& hardware, Space space);
  AnalyticModel(const AnalyticModel&) = delete;

  Estimate estimate(const LayerPlan& plan) const override { return estimatePlan(model_, hardware_, plan); }
  int64_t budget() const override { return hardware_.memoryBytes; }
  std::vector<FrameBound> frames() override;
  double roughBound(const Frame& frame) override;
  double bound(const Frame& frame) override;
  std::optional<LayerPlan> solve(const Frame& frame, double seconds) override;
  std::optional<int64_t> leastMemory() override;

 private:
  // Without the hardware's reserve. It stops at the first plan that needs no more than `enough`.
  double leastBytes(std::vector<Frame> frames, double enough);

  Model model_;
  Hardware hardware_;
  Space space_;
  FrameTables tables_{model_, hardware_, space_};
  std::map<std::pair<int, int>, double> slotBounds_;  // by stages and samples
};

}  // namespace shardwright::planner
