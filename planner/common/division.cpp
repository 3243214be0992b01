#include "planner/common/division.h"

#include <algorithm>

#include "planner/common/basics.h"

namespace shardwright::planner {
namespace {

enum class Goal { kLeastSlowest, kLeastSum };

struct Path {
  double slowest = kInfinity;
  double sum = kInfinity;
  std::vector<int> counts;
  explicit operator bool() const { return sum < kInfinity; }
};

// For each stage and then the end, a layer before which it cannot start if all stages are to cost less than
// `cap`. Under a tight cap this leaves each stage a narrow window. Empty if there is no division.
std::vector<int> earliestStarts(const DivisionProblem& problem, StageCosts& costs, double cap) {
  std::vector<int> starts(problem.stages + 1, problem.layers);
  for (int stage = problem.stages - 1; stage >= 0; --stage) {
    const int next = starts[stage + 1];
    const int latest =
        std::min(stage * problem.most, problem.layers - (problem.stages - stage) * problem.least);
    int first = std::max(stage * problem.least, next - problem.most);
    while (first <= latest && costs.floor(stage, first, std::max(problem.least, next - first)) >= cap)
      ++first;
    if (first > latest) return {};
    starts[stage] = first;
  }
  return starts;
}

// The best division by the costs known so far, among those whose stages all cost less than `cap`.
Path bestKnown(const DivisionProblem& problem, StageCosts& costs, Goal goal, double cap) {
  struct State {
    double slowest = kInfinity;
    double sum = kInfinity;
    int count = 0;
  };
  const std::vector<int> starts = earliestStarts(problem, costs, cap);
  if (starts.empty()) return {};
  const int width = problem.layers + 1;
  std::vector<State> states(static_cast<size_t>(problem.stages + 1) * width);
  states[0] = {0, 0, 0};
  for (int stage = 0; stage < problem.stages; ++stage) {
    const int after = problem.stages - stage - 1;
    for (int first = starts[stage]; first < problem.layers; ++first) {
      const State from = states[stage * width + first];
      if (from.sum == kInfinity) continue;
      const int left = problem.layers - first;
      const int most = std::min(problem.most, left - after * problem.least);
      for (int count = std::max(problem.least, starts[stage + 1] - first); count <= most; ++count) {
        if (costs.floor(stage, first, count) >= cap) break;
        const double cost = costs.known(stage, first, count);
        if (cost >= cap) continue;
        const State next{std::max(from.slowest, cost), from.sum + cost, count};
        State& to = states[(stage + 1) * width + first + count];
        const bool bySum = goal == Goal::kLeastSum || next.slowest == to.slowest;
        if (bySum ? next.sum < to.sum : next.slowest < to.slowest) to = next;
      }
    }
  }
  Path path{states.back().slowest, states.back().sum, std::vector<int>(problem.stages)};
  for (int stage = problem.stages, end = problem.layers; path && stage > 0; --stage) {
    path.counts[stage - 1] = states[stage * width + end].count;
    end -= path.counts[stage - 1];
  }
  return path;
}

// Known costs only rise, so a best path on which all are exact is the true best.
Path bestExact(const DivisionProblem& problem, StageCosts& costs, Goal goal, double cap) {
  while (true) {
    Path path = bestKnown(problem, costs, goal, cap);
    bool changed = false;
    for (int stage = 0, first = 0; path && stage < problem.stages; first += path.counts[stage++]) {
      if (!costs.settle(stage, first, path.counts[stage], cap)) continue;
      changed = true;
      if (costs.known(stage, first, path.counts[stage]) >= cap) break;
    }
    if (!changed) return path;
  }
}

// The slowest stage is part of the sum, so this much for it alone would reach the limit.
double loosestCap(const DivisionProblem& problem, double limit) {
  return limit / (problem.slowestWeight + problem.sumWeight);
}

double capGivenSum(const DivisionProblem& problem, double limit, double sum) {
  if (problem.slowestWeight == 0) return limit / problem.sumWeight;
  return (limit - problem.sumWeight * sum) / problem.slowestWeight;
}

}  // namespace

double divisionBound(const DivisionProblem& problem, StageCosts& costs, double limit) {
  const Path lightest = bestKnown(problem, costs, Goal::kLeastSum, loosestCap(problem, limit));
  if (!lightest) return limit;
  const Path evenest =
      bestKnown(problem, costs, Goal::kLeastSlowest, capGivenSum(problem, limit, lightest.sum));
  return evenest ? problem.slowestWeight * evenest.slowest + problem.sumWeight * lightest.sum : limit;
}

// Starts from the evenest division. A better one has a slower slowest stage and a smaller sum, so the
// lightest divisions are visited under a falling cap until the cap meets the evenest.
std::optional<Division> divide(const DivisionProblem& problem, StageCosts& costs, double limit) {
  std::optional<Division> best;
  const auto offer = [&](const Path& path) {
    const double cost = problem.slowestWeight * path.slowest + problem.sumWeight * path.sum;
    if (cost >= limit) return;
    limit = cost;
    best = {cost, path.counts};
  };
  const Path floor = bestKnown(problem, costs, Goal::kLeastSum, loosestCap(problem, limit));
  if (!floor) return best;
  const Path evenest = bestExact(problem, costs, Goal::kLeastSlowest, capGivenSum(problem, limit, floor.sum));
  if (!evenest) return best;
  offer(evenest);
  if (problem.sumWeight == 0 || problem.least == problem.most) return best;
  for (double cap = capGivenSum(problem, limit, floor.sum); cap > evenest.slowest;) {
    const Path lightest = bestExact(problem, costs, Goal::kLeastSum, cap);
    if (!lightest) break;
    offer(lightest);
    cap = std::min(lightest.slowest, capGivenSum(problem, limit, lightest.sum));
  }
  return best;
}

}  // namespace shardwright::planner
