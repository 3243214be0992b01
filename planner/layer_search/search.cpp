#include "planner/layer_search/search.h"

#include <algorithm>
#include <queue>
#include <tuple>

namespace shardwright::planner {
namespace {

// A frame is searched just past its bound first, and then ever further, because a tight limit prunes most
// of the work and a miss is a better bound.
constexpr double kFirstReach = 0.02;
constexpr double kLastReach = 2;

enum class Step { kRoughBound, kBound, kSolve };

struct Candidate {
  double throughput;  // an upper bound
  Frame frame;
  Step step;
  double reach = kFirstReach;  // how far past the bound to look next

  // Among equals the simpler frame goes first, and so wins the tie.
  auto rank() const { return std::tuple(throughput, -frame.chunks(), -frame.batch, -frame.microBatches); }
  bool operator<(const Candidate& other) const { return rank() < other.rank(); }
};

}  // namespace

void failNothingFits(int64_t leastBytes) {
  fail("no plan fits. The least memory that would do is ", formatBytesUp(leastBytes),
       " per GPU. Allow that much, or use more GPUs, a shorter sequence or smaller micro-batches.");
}

std::vector<RankedPlan> search(CostModel& model, int count) {
  std::vector<Candidate> candidates;
  for (const auto& [frame, seconds] : model.frames())
    candidates.push_back({frame.batch / seconds, frame, Step::kRoughBound});
  std::priority_queue queue(std::less<>(), std::move(candidates));

  std::vector<RankedPlan> plans;
  double toBeat = 0;
  while (!queue.empty() && queue.top().throughput > toBeat) {
    const Candidate next = queue.top();
    queue.pop();
    if (next.step != Step::kSolve) {
      const bool rough = next.step == Step::kRoughBound;
      const double seconds = rough ? model.roughBound(next.frame) : model.bound(next.frame);
      queue.push({std::min(next.throughput, next.frame.batch / seconds), next.frame,
                  rough ? Step::kBound : Step::kSolve});
      continue;
    }
    const double wanted = std::max(toBeat, next.reach > kLastReach ? 0 : next.throughput / (1 + next.reach));
    const auto found = model.solve(next.frame, wanted > 0 ? next.frame.batch / wanted : kInfinity);
    if (!found) {
      queue.push({wanted, next.frame, Step::kSolve, 2 * next.reach});
      continue;
    }
    RankedPlan ranked{*found, model.estimate(*found)};
    const auto place =
        std::ranges::upper_bound(plans, ranked.throughput(), std::greater<>(), &RankedPlan::throughput);
    plans.insert(place, std::move(ranked));
    if (std::ssize(plans) > count) plans.pop_back();
    if (std::ssize(plans) == count) toBeat = plans.back().throughput();
  }
  if (!plans.empty()) return plans;
  if (const std::optional<int64_t> least = model.leastMemory()) failNothingFits(*least);
  fail(
      "no plan is possible at any memory: the batch, the micro-batches and the allowed degrees cannot use "
      "all the GPUs. Allow a larger batch, or more kinds of parallelism.");
}

}  // namespace shardwright::planner
