#pragma once

#include <vector>

#include "planner/galvatron/problem.h"
#include "planner/layer_search/search.h"

namespace shardwright::planner::galvatron {

// Galvatron's figures over Galvatron's search space.
class GalvatronModel : public CostModel {
 public:
  explicit GalvatronModel(Problem problem);

  Estimate estimate(const LayerPlan& plan) const override;
  int64_t budget() const override;
  std::vector<FrameBound> frames() override;
  double bound(const Frame& frame) override;
  std::optional<LayerPlan> solve(const Frame& frame, double seconds) override;
  std::optional<int64_t> leastMemory() override;

  std::vector<Strategy> layerStrategies(const Frame& frame) const;

 private:
  class Cases;

  Problem problem_;
};

}  // namespace shardwright::planner::galvatron
