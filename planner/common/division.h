#pragma once

// Cuts a sequence of layers, or of any parts that must stay whole, into pipeline stages.

#include <optional>
#include <vector>

namespace shardwright::planner {

// What a stage costs when it holds `count` layers from `first` on. Exact costs are dear, so the search
// asks for one only when the stage lies on a division that looks best.
class StageCosts {
 public:
  virtual ~StageCosts() = default;
  // A lower bound that never falls as `count` grows.
  virtual double floor(int stage, int first, int count) { return 0; }
  // The best lower bound known so far.
  virtual double known(int stage, int first, int count) = 0;
  // Makes `known` exact, or raises it to `limit` or more. Returns whether there was work to do.
  virtual bool settle(int stage, int first, int count, double limit) { return false; }
};

struct DivisionProblem {
  int layers = 0;
  int stages = 0;
  int least = 1;  // layers in a stage
  int most = 0;
  double slowestWeight = 1;
  double sumWeight = 0;
};

struct Division {
  double cost = 0;  // slowestWeight x the dearest stage + sumWeight x all stages
  std::vector<int> counts;
};

// The exact optimum, if it costs less than `limit`.
std::optional<Division> divide(const DivisionProblem& problem, StageCosts& costs, double limit);

// A lower bound on the optimum that settles nothing.
double divisionBound(const DivisionProblem& problem, StageCosts& costs, double limit);

}  // namespace shardwright::planner
