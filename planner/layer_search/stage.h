#pragma once

// One pipeline stage as a knapsack: each layer takes one choice from its type's menu, at least total cost
// within a memory budget. Nothing here knows what a choice means.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace shardwright::planner {

struct Choice {
  double cost = 0;
  int64_t bytes = 0;    // adds up over layers
  int64_t scratch = 0;  // only the largest in the stage counts
  int layout = 0;       // of the activations that enter and leave
  int id = 0;
};
using Menu = std::vector<Choice>;

// Drops each choice that another of the same layout equals or beats in every respect; the first of equals
// stays.
void dropDominated(Menu& menu);

// The cost of handing activations from one layout to another. kAny stands for no neighbour.
class LayoutCosts {
 public:
  static constexpr int kAny = -1;
  explicit LayoutCosts(int layouts = 1) : layouts_(layouts), costs_(static_cast<size_t>(layouts) * layouts) {}
  int layouts() const { return layouts_; }
  void set(int from, int to, double cost) { costs_[from * layouts_ + to] = cost; }
  double operator()(int from, int to) const {
    return from == kAny || to == kAny ? 0 : costs_[from * layouts_ + to];
  }

 private:
  int layouts_;
  std::vector<double> costs_;
};

// Lower bounds from letting a layer take fractions of choices. For any price of a byte, the cheapest
// priced choices, less the price of the budget, bound the cost; the best price is a slope of some menu's
// convex hull.
class Relaxation {
 public:
  Relaxation() = default;
  explicit Relaxation(std::span<const Menu> menus);

  // `counts` holds the number of layers for each menu. Infinite if they cannot fit.
  double bound(std::span<const int> counts, int64_t budget) const { return solve(counts, budget).cost; }
  double bound(int count, int64_t budget) const { return bound({&count, 1}, budget); }
  // The best price, then a few on each side of it.
  std::vector<double> pricesAround(std::span<const int> counts, int64_t budget) const;
  int64_t leastBytes(int menu) const { return smallest_[menu].bytes; }

 private:
  // Moves one layer to the next corner of its menu's hull.
  struct Transition {
    int menu;
    int64_t bytes;
    double price;  // cost saved per byte
  };
  struct Optimum {
    double cost;
    size_t step;  // the first that did not fit
  };
  Optimum solve(std::span<const int> counts, int64_t budget) const;

  std::vector<Choice> smallest_;
  std::vector<Transition> steps_;  // by falling price
};

struct Slot {
  int menu = 0;
  bool followsLayout = true;  // false where a chunk starts: the transfer between stages lays it out anew
};

struct StageProblem {
  std::span<const Menu> menus;
  std::span<const Slot> slots;
  const LayoutCosts* reshard = nullptr;
  int entry = LayoutCosts::kAny;  // the layout before the first slot
  int exit = LayoutCosts::kAny;   // and after the last
  int64_t budget = 0;
  int64_t scratch = 0;  // needed whatever the layers choose
};

struct StageSolution {
  double cost = 0;
  std::vector<int> ids;
};

// The exact optimum, if it costs less than `limit`.
std::optional<StageSolution> solveStage(const StageProblem& problem, double limit);

// The smallest budget under which `counts` layers of each menu fit beside `scratch`.
double leastBudget(std::span<const Menu> menus, std::span<const int> counts, int64_t scratch);

}  // namespace shardwright::planner
