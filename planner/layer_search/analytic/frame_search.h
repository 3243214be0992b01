#pragma once

// The exact search within one frame of the accurate model.

#include <map>
#include <optional>
#include <vector>

#include "planner/layer_search/analytic/layer_cost.h"
#include "planner/layer_search/analytic/space.h"
#include "planner/layer_search/stage.h"

namespace shardwright::planner {

// What frames share: the ways to use a stage of each width, and names for the model's runs of layers.
class FrameTables {
 public:
  FrameTables(const Model& model, const Hardware& hardware, const Space& space);

  const std::vector<Strategy>& degrees(int stages);
  // Equal for runs of layers that have the same types in the same order.
  int runName(int first, int count) const { return runNames_[first * (model.layers.size() + 1) + count]; }

  const Model& model;
  const Hardware& hardware;
  const Space& space;

 private:
  std::map<int, std::vector<Strategy>> degrees_;
  std::vector<int> runNames_;
};

class FrameSearch {
 public:
  FrameSearch(FrameTables& tables, const Frame& frame);

  // A lower bound on the step that treats the stages' memory as one pool.
  double bound() const;
  // The same for one slot. It holds under every schedule, and for any number of micro-batches.
  double slotBound() const;
  std::optional<LayerPlan> solve(double limit);
  // The least memory that a plan needs, without the hardware's reserve; `limit` if that is no more.
  double leastBytes(double limit);

 private:
  class Loads;
  class Needs;

  // A choice before the number of micro-batches in flight is known.
  struct Priced {
    Strategy strategy;
    double load;
    LayerCost cost;
    int layout;
  };
  struct Overhead {
    double load = 0;
    int64_t bytes = 0;
    int64_t scratch = 0;
  };
  struct Embedding {
    Strategy strategy;
    int layout = LayoutCosts::kAny;
    Overhead first;
    Overhead last;
  };
  struct StageMenus {
    std::vector<Menu> menus;
    Relaxation relaxation;
    std::vector<int64_t> leastScratch;
  };

  int layoutIndex(const Strategy& strategy);
  Overhead overheadOf(int stage, const Strategy& embedding) const;
  Overhead overheadAt(int stage, const Embedding& embedding) const;
  std::vector<Embedding> unbeatenEmbeddings();
  static Embedding cheapestOf(const std::vector<Embedding>& embeddings);
  double pooledLoad(double slots, double steps, double inFlight) const;
  const StageMenus& menusAt(int stage);
  // With an interleaved schedule, `first` and `count` stand for the stage's chunks, which are all one size.
  std::vector<int> layersOf(int stage, int first, int count) const;
  std::vector<int> typeCounts(int stage, int first, int count) const;

  FrameTables& tables_;
  const Model& model_;
  Frame frame_;
  PipelineCost pipeline_;
  int64_t budget_;
  std::vector<Layout> layouts_;
  std::vector<std::vector<Priced>> priced_;  // by type
  std::map<double, StageMenus> menus_;       // by micro-batches in flight
  std::vector<Overhead> middle_;
};

}  // namespace shardwright::planner
