// The step time is the largest of some terms: a line in the stages' work, alone or plus one stage's sync less
// the work before it. A stage's sync is thus only in its own terms, and other stages see only its work.
//
// To meet a target, each stage takes the least work that keeps its own terms within it, given what is known
// of the others. Least works only rise, so repeating this ends in a plan or in a stage with no mix.
//
// That decides all terms but those of line 1, in which the work of middle stages counts negatively: a slower
// stage hides a later one's sync. Where such a term is too large, the search branches on a stage's work.
#include "planner/galvatron/pipeline.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace shardwright::planner::galvatron {
namespace {

// A plan must win by twice this share, and may miss a target by once.
constexpr double kTargetSlack = 1e-10;

double termWeight(const Frame& frame, int line, int synced, int stage) {
  return lineWeight(line, frame, stage) - (stage < synced ? 1 : 0);
}

double relaxed(const Stage& stage, double workWeight, double syncWeight) {
  return stage.options->relaxation(workWeight, syncWeight).bound(stage.layers, stage.budgetMb) +
         workWeight * stage.embedding.work + syncWeight * stage.embedding.sync;
}

// What is known of one stage in the plans that meet the target.
struct Known {
  double least = -kInfinity;  // of its work
  double most = kInfinity;
  double floor = -kInfinity;  // likewise, but imposed by a branch
  double ceiling = kInfinity;
  std::optional<Mix> mix;  // one that suits the others at their best
};
using Knowledge = std::vector<Known>;

class PipelineSearch {
 public:
  PipelineSearch(const Frame& frame, std::span<const Stage> stages, double limitMs)
      : frame_(frame), stages_(stages), limit_(limitMs) {}

  // Asks in turn for any better plan, and for one halfway to the lower bound.
  std::optional<PipelineSolution> run() {
    double bound = pipelineBound(frame_, stages_);
    Knowledge all = mapped(stages_, [](const Stage& stage) { return Known{relaxed(stage, 1, 0)}; });
    while (bound < toBeat() && meets(toBeat(), all)) {
      const double halfway = (bound + limit_) / 2;
      if (halfway >= toBeat()) break;
      if (Knowledge trial = all; meets(halfway, trial)) {
        all = std::move(trial);
      } else {
        bound = halfway;
      }
    }
    return best_;
  }

 private:
  double toBeat() const { return limit_ * (1 - std::copysign(2 * kTargetSlack, limit_)); }

  std::vector<TimeLimit> limitsOf(int stage, double target, const Knowledge& all) const {
    std::vector<TimeLimit> limits;
    double ceiling = all[stage].ceiling;
    for (int line = 0; line < kPipelineLines; ++line) {
      double plain = 0;
      double synced = 0;
      for (int other = 0; other < frame_.stages; ++other) {
        if (other == stage) continue;
        const double weight = termWeight(frame_, line, stage, other);
        plain += lineWeight(line, frame_, other) * all[other].least;
        synced += weight * (weight < 0 ? all[other].most : all[other].least);
      }
      const double weight = lineWeight(line, frame_, stage);
      if (weight > 0) ceiling = std::min(ceiling, (target - plain) / weight);
      limits.push_back({weight, 1, target - synced});
    }
    limits.push_back({1, 0, ceiling});
    if (all[stage].floor > -kInfinity) limits.push_back({-1, 0, -all[stage].floor});
    return limits;
  }

  // Gives each stage a mix that suits the others at their best. False if one has none.
  bool settle(double target, Knowledge& all) const {
    for (int stage = 0, settled = 0; settled < frame_.stages;
         stage = (stage + 1) % frame_.stages, ++settled) {
      Known& known = all[stage];
      const std::vector<TimeLimit> limits = limitsOf(stage, target, all);
      const auto allows = [&](const TimeLimit& limit) { return limit.allows(known.mix->time); };
      if (known.mix && std::ranges::all_of(limits, allows)) continue;
      std::optional<ExtremeMix> found = findMix(stages_[stage], limits, Extreme::kLeastWork);
      if (!found) return false;
      known.least = std::max(known.least, found->bound);
      known.mix = std::move(found->mix);
      settled = 0;
    }
    return true;
  }

  // Learns how slow the middle stages can be.
  bool boundSlowness(double target, Knowledge& all) const {
    for (int stage = 1; stage + 1 < frame_.stages; ++stage) {
      const auto found = findMix(stages_[stage], limitsOf(stage, target, all), Extreme::kMostWork);
      if (!found) return false;
      all[stage].most = std::min(all[stage].most, found->bound);
    }
    return true;
  }

  // Records the plan of the stages' mixes if it is the best so far, and returns its time.
  double offer(const Knowledge& all) {
    const double ms = stepMs(frame_, mapped(all, [](const Known& known) { return known.mix->time; }));
    if (ms + kTargetSlack / 2 * std::abs(ms) >= limit_) return ms;
    limit_ = ms;
    best_ = {ms, {}};
    for (int stage = 0; stage < frame_.stages; ++stage) {
      const std::vector<int>& counts = all[stage].mix->counts;
      for (size_t i = 0; i < counts.size(); ++i)
        best_->ids.insert(best_->ids.end(), counts[i], stages_[stage].options->all()[i].id);
    }
    return ms;
  }

  // Whether some plan meets the target. What it adds to `all` holds for every lower target too.
  bool meets(double target, Knowledge& all) {
    const double allowed = target + kTargetSlack * std::abs(target);
    if (!settle(target, all)) return false;
    if (offer(all) <= allowed) return true;
    if (!boundSlowness(target, all) || !settle(target, all)) return false;
    const double ms = offer(all);
    return ms <= allowed || branch(target, ms - target, all);
  }

  // Splits the range of the stage whose mix adds most to the largest term, beyond what the others counted on.
  bool branch(double target, double excess, const Knowledge& all) {
    int line = 0;
    int synced = 0;
    double largest = -kInfinity;
    for (int l = 0; l < kPipelineLines; ++l) {
      double term = 0;
      for (int s = 0; s < frame_.stages; ++s) term += lineWeight(l, frame_, s) * all[s].mix->time.work;
      for (int s = 0; s < frame_.stages; term -= all[s++].mix->time.work) {
        const double sync = all[s].mix->time.sync;
        const double value = term + (s == 0 ? std::max(0.0, sync) : sync);
        if (value > largest) std::tie(largest, line, synced) = std::tuple(value, l, s);
      }
    }
    int chosen = 0;
    double room = 0;  // negative if it should get faster
    for (int stage = 1; stage + 1 < frame_.stages; ++stage) {
      const double weight = termWeight(frame_, line, synced, stage);
      const double way = (weight < 0 ? all[stage].most : all[stage].least) - all[stage].mix->time.work;
      if (weight != 0 && std::abs(way) > std::abs(room)) std::tie(chosen, room) = std::tuple(stage, way);
    }
    const double cut = all[chosen].mix->time.work + std::clamp(room / 2, -excess, excess);
    for (const bool slower : {room > 0, room <= 0}) {
      Knowledge part = all;
      Known& known = part[chosen];
      if (slower) {
        known.floor = known.least = cut;
      } else {
        known.ceiling = known.most = cut;
      }
      if (meets(target, part)) return true;
    }
    return false;
  }

  const Frame& frame_;
  std::span<const Stage> stages_;
  double limit_;
  std::optional<PipelineSolution> best_;
};

}  // namespace

double pipelineBound(const Frame& frame, std::span<const Stage> stages) {
  std::vector<double> work;
  for (const Stage& stage : stages) {
    work.push_back(relaxed(stage, 1, 0));
    if (work.back() == kInfinity) return kInfinity;
  }
  double bound = 0;
  for (int line = 0; line < kPipelineLines; ++line) {
    const double weight = lineWeight(line, frame, 0);
    double ms = std::max(weight * work[0], relaxed(stages[0], weight, 1));
    for (int stage = 1; stage < frame.stages; ++stage) ms += lineWeight(line, frame, stage) * work[stage];
    bound = std::max(bound, ms);
  }
  return bound;
}

std::optional<PipelineSolution> solvePipeline(const Frame& frame, std::span<const Stage> stages,
                                              double limitMs) {
  return PipelineSearch(frame, stages, limitMs).run();
}

}  // namespace shardwright::planner::galvatron
