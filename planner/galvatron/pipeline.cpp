#include "planner/galvatron/pipeline.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace shardwright::planner::galvatron {
namespace {

constexpr double kRounding = 1e-11;
// Partial plans that one pipeline may try. Only the last scope can come near it.
constexpr int64_t kWorkLimit = 4'000'000;

// Galvatron subtracts earlier stages' work from a stage's synchronisation, so a slower middle stage can score
// better, and dropping slower options is not always sound. The search therefore widens its scope until the
// optimum within the scope, which is a lower bound, is also a true score.
enum class Scope {
  kFirstSync,  // only the first stage synchronises
  kMonotone,   // every term in which more work never helps
  kAll,
};

// Stage times at or past this line cannot beat the best plan so far.
struct HalfPlane {
  double workWeight;
  double syncWeight;
  double cap;
};

struct Candidate {
  StageTime time;
  std::vector<int> ids;
};

struct Label {
  int64_t mb;
  StageTime time;
  int parent;
  int id;
};

// Keeps labels that no other beats in memory, work and sync.
void keepUnbeaten(std::vector<Label>& grown, std::vector<Label>& kept) {
  std::ranges::sort(grown, {}, [](const Label& l) { return std::tie(l.mb, l.time.work, l.time.sync); });
  std::map<double, double> stairs;  // sync falls as work rises
  for (const Label& label : grown) {
    const double slack = kRounding * std::abs(label.time.work);
    auto step = stairs.upper_bound(label.time.work + slack);
    if (step != stairs.begin() && std::prev(step)->second <= label.time.sync + slack) continue;
    step = stairs.lower_bound(label.time.work);
    while (step != stairs.end() && step->second >= label.time.sync) step = stairs.erase(step);
    stairs[label.time.work] = label.time.sync;
    kept.push_back(label);
  }
}

// The same, but among labels of equal work only.
void keepEachWork(std::vector<Label>& grown, std::vector<Label>& kept) {
  std::ranges::sort(grown, {}, [](const Label& l) { return l.time.work; });
  std::vector<Label> equals;
  for (size_t i = 0; i < grown.size(); ++i) {
    equals.push_back(grown[i]);
    if (i + 1 < grown.size() && grown[i + 1].time.work <= equals[0].time.work * (1 + kRounding / 2)) continue;
    keepUnbeaten(equals, kept);
    equals.clear();
  }
}

// What `line`, plus the exposed synchronisation of `stage` if `synced`, takes from the other stages' work.
// Nothing if more work on one of them would lower it.
std::optional<double> restOfLine(const Frame& frame, std::span<const double> work, int line, int stage,
                                 bool synced) {
  double rest = 0;
  for (int other = 0; other < frame.stages; ++other) {
    const double weight = lineWeight(line, frame, other) - (synced && other < stage ? 1 : 0);
    if (weight < 0) return std::nullopt;
    if (other != stage) rest += weight * work[other];
  }
  return rest;
}

double relaxed(const Stage& stage, double workWeight, double syncWeight) {
  return stage.options->relaxation(workWeight, syncWeight).bound(stage.layers, stage.budgetMb) +
         workWeight * stage.embedding.work + syncWeight * stage.embedding.sync;
}

class Solver {
 public:
  Solver(const Frame& frame, std::span<const Stage> stages, double limitMs)
      : frame_(frame), stages_(stages), limit_(limitMs), chosen_(stages.size()), times_(stages.size()) {}

  PipelineSolution run() {
    for (const Stage& stage : stages_) {
      std::optional<Candidate> fastest = cheapest(stage, 1, 0);
      if (!fastest) return best_;
      leastWork_.push_back(fastest->time.work);
      fastest_.push_back(std::move(*fastest));
    }
    // Two good plans first, so that the frontiers start narrow.
    const Candidate balanced = *cheapest(stages_[0], frame_.microBatches, 1);
    for (size_t i = 0; i < stages_.size(); ++i) choose(i, fastest_[i]);
    offer();
    choose(0, balanced);
    offer();
    for (const Scope scope : {Scope::kFirstSync, Scope::kMonotone, Scope::kAll}) {
      if (searchWithin(scope) >= limit_ * (1 - 2 * kRounding) || !best_.proven) break;
    }
    return best_;
  }

 private:
  static std::optional<Candidate> cheapest(const Stage& stage, double workWeight, double syncWeight) {
    const Menu menu = stage.options->menu(workWeight, syncWeight);
    const std::vector<Slot> slots(stage.layers);
    const LayoutCosts free;
    const auto found = solveStage(
        {.menus = {&menu, 1}, .slots = slots, .reshard = &free, .budget = stage.budgetMb}, kInfinity);
    if (!found) return std::nullopt;
    Candidate candidate{stage.embedding, {}};
    for (const int position : found->ids) {
      const Option& option = stage.options->all()[position];
      candidate.time = {candidate.time.work + option.time.work, candidate.time.sync + option.time.sync};
      candidate.ids.push_back(option.id);
    }
    return candidate;
  }

  void choose(size_t stage, const Candidate& candidate) {
    chosen_[stage] = &candidate;
    times_[stage] = candidate.time;
  }

  void offer() {
    const double ms = stepMs(frame_, times_);
    if (ms >= limit_) return;
    limit_ = ms;
    best_.ms = ms;
    best_.ids.clear();
    for (const Candidate* stage : chosen_) {
      const auto first = best_.ids.insert(best_.ids.end(), stage->ids.begin(), stage->ids.end());
      std::sort(first, best_.ids.end());
    }
  }

  bool spend(int64_t work) {
    work_ += work;
    if (scope_ != Scope::kFirstSync && work_ > kWorkLimit) best_.proven = false;
    return best_.proven;
  }

  // Returns the optimum within the scope, or the limit if that is lower.
  double searchWithin(Scope scope) {
    scope_ = scope;
    work_ = 0;
    cutoff_ = limit_ * (1 - kRounding);
    frontiers_.assign(stages_.size(), {});
    bool laterMatters = false;
    for (int i = frame_.stages - 1; i >= 0; --i) {
      const double earlier = std::accumulate(leastWork_.begin(), leastWork_.begin() + i, 0.0);
      const bool exposed = i == 0 || (scope != Scope::kFirstSync && fastest_[i].time.sync > earlier);
      const bool slowerHelps = scope == Scope::kAll && laterMatters && i > 0;
      frontiers_[i] = exposed || slowerHelps ? frontier(i, slowerHelps) : std::vector{fastest_[i]};
      if (frontiers_[i].empty()) return cutoff_;
      laterMatters = laterMatters || exposed;
    }
    combine(0);
    return cutoff_;
  }

  std::vector<HalfPlane> halfPlanes(int stage) const {
    std::vector<HalfPlane> planes;
    for (int line = 0; line < kPipelineLines; ++line) {
      const double weight = lineWeight(line, frame_, stage);
      const double plain = *restOfLine(frame_, leastWork_, line, stage, false);
      planes.push_back({weight, 0, cutoff_ - plain});
      if (const auto synced = restOfLine(frame_, leastWork_, line, stage, true)) {
        planes.push_back({weight, 1, cutoff_ - *synced});
        planes.push_back({weight, 0.5, cutoff_ - (plain + *synced) / 2});
      }
    }
    return planes;
  }

  // The stage's times that could be part of a better plan, by rising work.
  std::vector<Candidate> frontier(int index, bool keepSlower) {
    const Stage& stage = stages_[index];
    const std::vector<HalfPlane> planes = halfPlanes(index);
    const auto bounds = mapped(
        planes, [&](const HalfPlane& p) { return &stage.options->relaxation(p.workWeight, p.syncWeight); });
    const auto promising = [&](const Label& l, int left) {
      for (size_t i = 0; i < planes.size(); ++i) {
        const double sofar = planes[i].workWeight * l.time.work + planes[i].syncWeight * l.time.sync;
        if (sofar + bounds[i]->bound(left, stage.budgetMb - l.mb) >= planes[i].cap) return false;
      }
      return true;
    };

    std::vector<Label> labels{{0, stage.embedding, -1, -1}};
    std::vector<Label> grown;
    size_t first = 0;
    for (int left = stage.layers - 1; left >= 0; --left) {
      grown.clear();
      for (size_t parent = first; parent < labels.size(); ++parent) {
        if (!spend(std::ssize(stage.options->all()))) return {};
        const Label& from = labels[parent];
        for (const Option& option : stage.options->all()) {
          Label label{from.mb + option.mb,
                      {from.time.work + option.time.work, from.time.sync + option.time.sync},
                      static_cast<int>(parent),
                      option.id};
          if (!promising(label, left)) continue;
          if (left == 0) label.mb = 0;  // memory that fits no longer matters
          grown.push_back(label);
        }
      }
      first = labels.size();
      (keepSlower ? keepEachWork : keepUnbeaten)(grown, labels);
    }
    std::vector<Candidate> candidates;
    for (size_t last = first; last < labels.size(); ++last) {
      Candidate& candidate = candidates.emplace_back(Candidate{labels[last].time, {}});
      for (const Label* l = &labels[last]; l->parent >= 0; l = &labels[l->parent])
        candidate.ids.push_back(l->id);
    }
    return candidates;
  }

  // The score within the scope, with the stages from `decided` on at their least work and not synchronising.
  double scoreWithin(int decided) const {
    double score = 0;
    for (int line = 0; line < kPipelineLines; ++line) {
      double total = 0;
      double earlier = 0;
      double exposed = 0;
      for (int i = 0; i < frame_.stages; ++i) {
        const double work = i < decided ? times_[i].work : leastWork_[i];
        total += lineWeight(line, frame_, i) * work;
        const bool counts =
            scope_ == Scope::kAll || i == 0 || (scope_ == Scope::kMonotone && (line != 1 || i == 1));
        if (i < decided && counts) exposed = std::max(exposed, times_[i].sync - earlier);
        earlier += work;
      }
      score = std::max(score, total + exposed);
    }
    return score;
  }

  void combine(int stage) {
    if (stage == frame_.stages) {
      cutoff_ = scoreWithin(stage) * (1 - kRounding);
      offer();
      return;
    }
    for (const Candidate& candidate : frontiers_[stage]) {
      if (!spend(1)) return;
      choose(stage, candidate);
      if (scoreWithin(stage + 1) < cutoff_) combine(stage + 1);
    }
  }

  const Frame& frame_;
  std::span<const Stage> stages_;
  double limit_;
  double cutoff_ = 0;
  Scope scope_ = Scope::kFirstSync;
  int64_t work_ = 0;
  std::vector<Candidate> fastest_;
  std::vector<double> leastWork_;
  std::vector<std::vector<Candidate>> frontiers_;
  std::vector<const Candidate*> chosen_;
  std::vector<StageTime> times_;
  PipelineSolution best_;
};

}  // namespace

Menu StageOptions::menu(double workWeight, double syncWeight) const {
  Menu menu;
  for (const Option& option : options_) {
    menu.push_back({.cost = workWeight * option.time.work + syncWeight * option.time.sync,
                    .bytes = option.mb,
                    .id = static_cast<int>(menu.size())});
  }
  return menu;
}

const Relaxation& StageOptions::relaxation(double workWeight, double syncWeight) {
  const auto [entry, added] = relaxations_.try_emplace({workWeight, syncWeight});
  if (added) {
    const Menu weighted = menu(workWeight, syncWeight);
    entry->second = Relaxation({&weighted, 1});
  }
  return entry->second;
}

double pipelineBound(const Frame& frame, std::span<const Stage> stages) {
  std::vector<double> work;
  for (const Stage& stage : stages) {
    work.push_back(relaxed(stage, 1, 0));
    if (work.back() == kInfinity) return kInfinity;
  }
  double bound = 0;
  for (int line = 0; line < kPipelineLines; ++line) {
    const double weight = lineWeight(line, frame, 0);
    const double first = std::max(weight * work[0], relaxed(stages[0], weight, 1));
    bound = std::max(bound, first + *restOfLine(frame, work, line, 0, false));
  }
  return bound;
}

PipelineSolution solvePipeline(const Frame& frame, std::span<const Stage> stages, double limitMs) {
  return Solver(frame, stages, limitMs).run();
}

}  // namespace shardwright::planner::galvatron
