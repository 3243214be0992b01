#include "planner/galvatron/stage_mix.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <tuple>

#include "planner/common/simplex.h"

namespace shardwright::planner::galvatron {
namespace {

// Sums of the same times in another order differ by less than this share.
constexpr double kSameTime = 1e-13;
constexpr double kNearlyWhole = 1e-7;
// How many relaxations go into improving a mix where only a bound is promised.
constexpr int kPatience = 400;

// The layers' values of some quantity as offset + unit * scaled, with `scaled` from 0 to 1. Their number is
// fixed, so the offsets add up to a constant.
struct ScaledRow {
  explicit ScaledRow(std::vector<double> values) : scaled(std::move(values)) {
    const auto [least, most] = std::ranges::minmax(scaled);
    offset = least;
    unit = most > least ? most - least : 1;
    for (double& value : scaled) value = (value - offset) / unit;
  }
  std::vector<double> scaled;
  double offset;
  double unit;
};

// Branch and bound. It takes the open node with the best bound, and dives from there to a leaf.
class MixSearch {
 public:
  MixSearch(const Stage& stage, std::span<const TimeLimit> limits, Extreme wanted)
      : stage_(stage),
        options_(stage.options->all()),
        limits_(limits),
        sign_(wanted == Extreme::kLeastWork ? 1 : -1),
        cost_(mapped(options_, [&](const Option& o) { return sign_ * o.time.work; })),
        program_(cost_.scaled) {
    program_.addRow(std::vector(options_.size(), 1.0), stage.layers, stage.layers);
    // Options that are too large to be chosen must not set the row's scale.
    addRow([&](const Option& o) { return 1.0 * std::min(o.mb, stage.budgetMb + 1); }, stage.budgetMb + 1e-3);
    for (const TimeLimit& limit : limits) {
      const auto weighted = [&](StageTime t) {
        return limit.workWeight * t.work + limit.syncWeight * t.sync;
      };
      addRow([&](const Option& o) { return weighted(o.time); }, limit.cap - weighted(stage.embedding));
      exact_ = exact_ && sign_ * limit.workWeight >= 0;
    }
  }

  std::optional<ExtremeMix> run() {
    Node root{0, mapped(options_, [&](const Option& o) {
                return Range{0, o.mb > stage_.budgetMb ? 0 : stage_.layers};
              })};
    for (const auto& [a, b] : stage_.options->needlessPairs())
      if (a == b) root.ranges[a].most = std::min(root.ranges[a].most, 1);
    open_.push(std::move(root));
    while (!open_.empty() && open_.top().bound < cutoff_) {
      if (best_ && !exact_ && solved_ > kPatience) {
        const double layers = stage_.layers * cost_.offset + cost_.unit * open_.top().bound;
        return ExtremeMix{*best_, stage_.embedding.work + sign_ * layers};
      }
      Node node = open_.top();
      open_.pop();
      dive(std::move(node));
    }
    return best_ ? std::optional(ExtremeMix{*best_, best_->time.work}) : std::nullopt;
  }

 private:
  struct Range {
    int least;
    int most;
  };
  struct Node {
    double bound;
    std::vector<Range> ranges;
    bool operator<(const Node& other) const { return bound > other.bound; }
  };
  // One branch has fewer than `count` layers of the option, and the other has the rest.
  struct Branch {
    int option;
    int count;
  };

  void addRow(const auto& valueOf, double cap) {
    const ScaledRow row(mapped(options_, valueOf));
    const double most = (cap - stage_.layers * row.offset) / row.unit;
    if (most < stage_.layers) program_.addRow(row.scaled, -kInfinity, most);
  }

  void dive(Node node) {
    relaxed_ = program_;
    while (std::ranges::all_of(node.ranges, [](Range r) { return r.least <= r.most; })) {
      for (int i = 0; i < std::ssize(options_); ++i)
        relaxed_.setRange(i, node.ranges[i].least, node.ranges[i].most);
      ++solved_;
      node.bound = relaxed_.solve(cutoff_);
      if (node.bound >= cutoff_) return;
      dropDearOptions(node);
      const std::optional<Branch> branch = branchOrOffer(node);
      if (!branch) return;
      Node more = node;
      node.ranges[branch->option].most = branch->count - 1;
      more.ranges[branch->option].least = branch->count;
      for (const auto& [a, b] : stage_.options->needlessPairs()) {
        if (a != b && (a == branch->option || b == branch->option))
          more.ranges[a + b - branch->option].most = 0;
      }
      if (relaxed_.value(branch->option) > branch->count - 0.5) std::swap(node, more);
      open_.push(std::move(more));
    }
  }

  void dropDearOptions(Node& node) const {
    for (int i = 0; best_ && i < std::ssize(options_); ++i) {
      Range& range = node.ranges[i];
      if (range.least == range.most) continue;
      const double price = relaxed_.costOfRising(i);
      if (price * (range.most - range.least) > cutoff_ - node.bound)
        range.most = range.least + static_cast<int>((cutoff_ - node.bound) / price);
    }
  }

  std::optional<Branch> branchOrOffer(const Node& node) {
    for (const auto& [a, b] : stage_.options->needlessPairs()) {
      if (a != b && relaxed_.value(a) > kNearlyWhole && relaxed_.value(b) > kNearlyWhole) return Branch{a, 1};
    }
    // The rarest option first, since a whole layer of it moves the bound the most.
    int rarest = -1;
    for (int i = 0; i < std::ssize(options_); ++i) {
      const double count = relaxed_.value(i);
      if (std::abs(count - std::round(count)) <= kNearlyWhole) continue;
      if (rarest < 0 || count < relaxed_.value(rarest)) rarest = i;
    }
    if (rarest >= 0) return Branch{rarest, static_cast<int>(std::ceil(relaxed_.value(rarest)))};

    Mix mix{stage_.embedding, std::vector<int>(options_.size())};
    int64_t mb = 0;
    for (int i = 0; i < std::ssize(options_); ++i) {
      const int count = mix.counts[i] = static_cast<int>(std::lround(relaxed_.value(i)));
      mix.time.work += count * options_[i].time.work;
      mix.time.sync += count * options_[i].time.sync;
      mb += count * options_[i].mb;
    }
    const auto allows = [&](const TimeLimit& limit) { return limit.allows(mix.time); };
    if (mb <= stage_.budgetMb && std::ranges::all_of(limits_, allows)) {
      cutoff_ = node.bound - 10 * kSameTime * std::abs(mix.time.work) / cost_.unit;
      best_ = std::move(mix);
      return std::nullopt;
    }
    // The relaxation tolerates rounding and the limits do not, so this mix has to be branched away.
    for (int i = 0; i < std::ssize(options_); ++i)
      if (mix.counts[i] > node.ranges[i].least) return Branch{i, mix.counts[i]};
    return std::nullopt;
  }

  const Stage& stage_;
  const std::vector<Option>& options_;
  std::span<const TimeLimit> limits_;
  double sign_;
  ScaledRow cost_;
  Simplex program_;
  Simplex relaxed_{{}};
  bool exact_ = true;
  std::priority_queue<Node> open_;
  std::optional<Mix> best_;
  double cutoff_ = kInfinity;
  int64_t solved_ = 0;
};

}  // namespace

const Relaxation& StageOptions::relaxation(double workWeight, double syncWeight) {
  const auto [entry, added] = relaxations_.try_emplace({workWeight, syncWeight});
  if (added) {
    const Menu menu = mapped(options_, [&](const Option& option) {
      return Choice{.cost = workWeight * option.time.work + syncWeight * option.time.sync,
                    .bytes = option.mb};
    });
    entry->second = Relaxation({&menu, 1});
  }
  return entry->second;
}

const std::vector<std::pair<int, int>>& StageOptions::needlessPairs() {
  if (needless_) return *needless_;
  struct Pair {
    StageTime time;
    // Each exchange of pairs lowers this, so exchanges end at a mix with no needless pair.
    std::tuple<int64_t, int, int> rank;
  };
  std::vector<Pair> pairs;
  for (int a = 0; a < std::ssize(options_); ++a) {
    for (int b = 0; b <= a; ++b) {
      const Option &x = options_[a], &y = options_[b];
      pairs.push_back({{x.time.work + y.time.work, x.time.sync + y.time.sync}, {x.mb + y.mb, a, b}});
    }
  }
  const auto work = [](const Pair& pair) { return pair.time.work; };
  std::ranges::sort(pairs, {}, work);
  needless_.emplace();
  for (const Pair& pair : pairs) {
    const double noise = kSameTime * std::abs(pair.time.work);
    const auto replaces = [&](const Pair& other) {
      return other.time.sync <= pair.time.sync + noise && other.rank < pair.rank;
    };
    if (std::any_of(std::ranges::lower_bound(pairs, work(pair) - noise, {}, work),
                    std::ranges::upper_bound(pairs, work(pair) + noise, {}, work), replaces)) {
      needless_->emplace_back(std::get<1>(pair.rank), std::get<2>(pair.rank));
    }
  }
  return *needless_;
}

std::optional<ExtremeMix> findMix(const Stage& stage, std::span<const TimeLimit> limits, Extreme wanted) {
  return MixSearch(stage, limits, wanted).run();
}

}  // namespace shardwright::planner::galvatron
