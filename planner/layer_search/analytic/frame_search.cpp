#include "planner/layer_search/analytic/frame_search.h"

#include <algorithm>
#include <unordered_map>

#include "planner/common/division.h"

namespace shardwright::planner {
namespace {

// A plan must win by more than rounding to replace another.
constexpr double kMargin = 1 - 1e-11;

DivisionProblem divisionProblem(const Frame& frame, int layers, double slowestWeight, double sumWeight) {
  const int even = layers / frame.stages;
  const bool fixed = frame.interleave > 1 || frame.stages == 1;
  return {layers, frame.stages, fixed ? even : 1, fixed ? even : layers, slowestWeight, sumWeight};
}

}  // namespace

FrameTables::FrameTables(const Model& model, const Hardware& hardware, const Space& space)
    : model(model), hardware(hardware), space(space) {
  const size_t layers = model.layers.size();
  runNames_.resize(layers * (layers + 1));
  std::unordered_map<int64_t, int> longer;  // a run's name and one more type give the longer run's name
  for (size_t first = 0; first < layers; ++first) {
    int name = 0;
    for (size_t count = 1; first + count <= layers; ++count) {
      const int64_t key = int64_t{name} * kMostLayers + model.layers[first + count - 1];
      name = longer.try_emplace(key, longer.size() + 1).first->second;
      runNames_[first * (layers + 1) + count] = name;
    }
  }
}

const std::vector<Strategy>& FrameTables::degrees(int stages) {
  const auto [entry, added] = degrees_.try_emplace(stages);
  if (added) entry->second = degreeChoices(space, space.ranks / stages, model.sequence);
  return entry->second;
}

// The load of each stage's best choices. Cells of the middle stages outlive a change of embedding.
class FrameSearch::Loads : public StageCosts {
 public:
  explicit Loads(FrameSearch& search)
      : search_(search), reshard_(static_cast<int>(search.layouts_.size())), cells_(search.frame_.stages) {
    for (int from = 0; from < reshard_.layouts(); ++from) {
      for (int to = 0; to < reshard_.layouts(); ++to) {
        reshard_.set(
            from, to,
            search.pipeline_.slots() * search.pipeline_.reshard(search.layouts_[from], search.layouts_[to]));
      }
    }
  }

  void use(const Embedding& embedding) {
    embedding_ = embedding;
    cells_.front().clear();
    cells_.back().clear();
  }

  double floor(int stage, int first, int count) override { return cell(stage, first, count).floor; }
  double known(int stage, int first, int count) override { return cell(stage, first, count).known; }

  bool settle(int stage, int first, int count, double limit) override {
    Cell& c = cell(stage, first, count);
    if (!c.ids.empty() || c.known >= limit) return false;
    std::vector<Slot> slots;
    int previous = -1;
    for (const int layer : search_.layersOf(stage, first, count)) {
      slots.push_back({search_.model_.layers[layer], slots.empty() || layer == previous + 1});
      previous = layer;
    }
    const Overhead overhead = search_.overheadAt(stage, embedding_);
    const StageProblem problem{
        .menus = search_.menusAt(stage).menus,
        .slots = slots,
        .reshard = &reshard_,
        .entry = stage == 0 ? embedding_.layout : LayoutCosts::kAny,
        .exit = stage == search_.frame_.stages - 1 ? embedding_.layout : LayoutCosts::kAny,
        .budget = search_.budget_ - overhead.bytes,
        .scratch = overhead.scratch};
    std::optional<StageSolution> found = solveStage(problem, limit - overhead.load);
    c.known = found ? found->cost + overhead.load : limit;
    if (found) c.ids = std::move(found->ids);
    return true;
  }

  LayerPlan plan(const std::vector<int>& counts) {
    const Frame& frame = search_.frame_;
    const std::vector<int>& types = search_.model_.layers;
    LayerPlan plan{search_.tables_.space.ranks, frame, counts, embedding_.strategy,
                   std::vector<Strategy>(types.size())};
    if (frame.interleave > 1) plan.division.assign(frame.chunks(), counts[0] / frame.interleave);
    for (int stage = 0, first = 0; stage < frame.stages; first += counts[stage++]) {
      auto id = cell(stage, first, counts[stage]).ids.begin();
      for (const int layer : search_.layersOf(stage, first, counts[stage])) {
        plan.layers[layer] = search_.priced_[types[layer]][*id++].strategy;
      }
    }
    return plan;
  }

 private:
  struct Cell {
    double floor = 0;
    double known = 0;
    std::vector<int> ids;  // once exact
  };

  Cell& cell(int stage, int first, int count) {
    const auto [entry, added] = cells_[stage].try_emplace(search_.tables_.runName(first, count));
    if (added) {
      const StageMenus& menus = search_.menusAt(stage);
      const std::vector<int> counts = search_.typeCounts(stage, first, count);
      const Overhead overhead = search_.overheadAt(stage, embedding_);
      int64_t scratch = overhead.scratch;
      for (size_t type = 0; type < counts.size(); ++type) {
        if (counts[type] > 0) scratch = std::max(scratch, menus.leastScratch[type]);
      }
      entry->second.floor = entry->second.known =
          overhead.load + menus.relaxation.bound(counts, search_.budget_ - overhead.bytes - scratch);
    }
    return entry->second;
  }

  FrameSearch& search_;
  LayoutCosts reshard_;
  Embedding embedding_;
  std::vector<std::unordered_map<int, Cell>> cells_;
};

// The least memory of each stage, for one embedding.
class FrameSearch::Needs : public StageCosts {
 public:
  explicit Needs(FrameSearch& search) : search_(search), cells_(search.frame_.stages) {}

  void use(const Embedding& embedding) {
    embedding_ = embedding;
    cells_.front().clear();
    cells_.back().clear();
  }

  double floor(int stage, int first, int count) override {
    const auto [entry, added] = cells_[stage].try_emplace(search_.tables_.runName(first, count));
    if (added) {
      const Overhead overhead = search_.overheadAt(stage, embedding_);
      entry->second = static_cast<double>(overhead.bytes) +
                      leastBudget(search_.menusAt(stage).menus, search_.typeCounts(stage, first, count),
                                  overhead.scratch);
    }
    return entry->second;
  }
  double known(int stage, int first, int count) override { return floor(stage, first, count); }

 private:
  FrameSearch& search_;
  Embedding embedding_;
  std::vector<std::unordered_map<int, double>> cells_;
};

FrameSearch::FrameSearch(FrameTables& tables, const Frame& frame)
    : tables_(tables),
      model_(tables.model),
      frame_(frame),
      pipeline_(tables.model, tables.hardware, tables.space.ranks, frame),
      budget_(tables.hardware.memoryBytes - tables.hardware.reservedBytes) {
  for (const LayerType& type : model_.types) {
    std::vector<Priced>& priced = priced_.emplace_back();
    for (const Strategy& s :
         layerStrategies(tables.space, tables.degrees(frame.stages), type, frame.samples())) {
      const LayerCost cost = layerCost(type, s, pipeline_.workload());
      priced.push_back({s, cost.load(pipeline_), cost, layoutIndex(s)});
    }
  }
  middle_.resize(frame.stages);
  for (int stage = 1; stage + 1 < frame.stages; ++stage) middle_[stage] = overheadOf(stage, {});
}

int FrameSearch::layoutIndex(const Strategy& strategy) {
  const auto index = std::ranges::find(layouts_, layoutOf(strategy)) - layouts_.begin();
  if (index == std::ssize(layouts_)) layouts_.push_back(layoutOf(strategy));
  return static_cast<int>(index);
}

FrameSearch::Overhead FrameSearch::overheadOf(int stage, const Strategy& embedding) const {
  const LayerCost cost = pipeline_.overhead(stage, embedding);
  return {cost.load(pipeline_), cost.bytes(1), wholeBytes(cost.scratch)};
}

FrameSearch::Overhead FrameSearch::overheadAt(int stage, const Embedding& embedding) const {
  return stage == 0 ? embedding.first : stage == frame_.stages - 1 ? embedding.last : middle_[stage];
}

std::vector<FrameSearch::Embedding> FrameSearch::unbeatenEmbeddings() {
  const auto noWorse = [](const Overhead& a, const Overhead& b) {
    return a.load <= b.load && a.bytes <= b.bytes && a.scratch <= b.scratch;
  };
  const auto beats = [&](const Embedding& a, const Embedding& b) {
    return a.layout == b.layout && noWorse(a.first, b.first) && noWorse(a.last, b.last);
  };
  std::vector<Embedding> kept;
  for (const Strategy& s :
       embeddingStrategies(tables_.space, tables_.degrees(frame_.stages), frame_.samples())) {
    Embedding next{s, layoutIndex(s), overheadOf(0, s)};
    if (frame_.stages > 1) next.last = overheadOf(frame_.stages - 1, s);
    if (std::ranges::any_of(kept, [&](const Embedding& old) { return beats(old, next); })) continue;
    std::erase_if(kept, [&](const Embedding& old) { return beats(next, old); });
    kept.push_back(next);
  }
  return kept;
}

// An embedding that is as good as any real one in every respect, and needs no resharding.
FrameSearch::Embedding FrameSearch::cheapestOf(const std::vector<Embedding>& embeddings) {
  const auto least = [](const Overhead& a, const Overhead& b) {
    return Overhead{std::min(a.load, b.load), std::min(a.bytes, b.bytes), std::min(a.scratch, b.scratch)};
  };
  Embedding cheapest{.first = embeddings[0].first, .last = embeddings[0].last};
  for (const Embedding& e : embeddings)
    cheapest = {.first = least(cheapest.first, e.first), .last = least(cheapest.last, e.last)};
  return cheapest;
}

const FrameSearch::StageMenus& FrameSearch::menusAt(int stage) {
  const double inFlight = pipeline_.inFlight(stage);
  const auto [entry, added] = menus_.try_emplace(inFlight);
  StageMenus& result = entry->second;
  if (!added) return result;
  for (const std::vector<Priced>& choices : priced_) {
    Menu& menu = result.menus.emplace_back();
    for (const Priced& p : choices) {
      menu.push_back({p.load, p.cost.bytes(inFlight), wholeBytes(p.cost.scratch), p.layout,
                      static_cast<int>(menu.size())});
    }
    dropDominated(menu);
    result.leastScratch.push_back(menu.empty() ? 0 : std::ranges::min(menu, {}, &Choice::scratch).scratch);
  }
  result.relaxation = Relaxation(result.menus);
  return result;
}

std::vector<int> FrameSearch::layersOf(int stage, int first, int count) const {
  const int size = count / frame_.interleave;
  std::vector<int> layers(count);
  for (int i = 0; i < count; ++i) {
    layers[i] = frame_.interleave == 1 ? first + i : (i / size * frame_.stages + stage) * size + i % size;
  }
  return layers;
}

std::vector<int> FrameSearch::typeCounts(int stage, int first, int count) const {
  if (model_.types.size() == 1) return {count};
  std::vector<int> counts(model_.types.size());
  for (const int layer : layersOf(stage, first, count)) ++counts[model_.layers[layer]];
  return counts;
}

// The least sum of the stages' loads, from the layers and the head alone.
double FrameSearch::pooledLoad(double slots, double steps, double inFlight) const {
  std::vector<int> counts(model_.types.size());
  for (const int type : model_.layers) ++counts[type];
  const auto choiceOf = [&](const Priced& p) {
    return Choice{slots * p.cost.perMicroBatch.total() + steps * p.cost.perStep.total(),
                  p.cost.bytes(inFlight)};
  };
  const auto menus = mapped(priced_, [&](const auto& choices) { return mapped(choices, choiceOf); });
  const double head =
      leastSecondsPerSample(model_.head, tables_.hardware, model_.precision) * frame_.samples();
  return Relaxation(menus).bound(counts, budget_ * frame_.stages) +
         slots * head * frame_.stages / tables_.space.ranks;
}

double FrameSearch::slotBound() const { return pooledLoad(1, 0, 1) / frame_.stages; }

double FrameSearch::bound() const {
  double load = pooledLoad(pipeline_.slots(), 1, pipeline_.inFlight(frame_.stages - 1));
  for (const Overhead& overhead : middle_) load += overhead.load;
  return load / frame_.stages;
}

std::optional<LayerPlan> FrameSearch::solve(double limit) {
  const std::vector<Embedding> embeddings = unbeatenEmbeddings();
  if (embeddings.empty()) return std::nullopt;
  const DivisionProblem problem = divisionProblem(frame_, static_cast<int>(model_.layers.size()),
                                                  pipeline_.slowestWeight(), pipeline_.sumWeight());
  Loads loads(*this);
  loads.use(cheapestOf(embeddings));
  if (divisionBound(problem, loads, limit) >= limit) return std::nullopt;

  std::vector<std::pair<double, size_t>> order;
  for (size_t i = 0; i < embeddings.size(); ++i) {
    loads.use(embeddings[i]);
    order.emplace_back(divisionBound(problem, loads, limit), i);
  }
  std::ranges::sort(order);
  std::optional<LayerPlan> best;
  for (const auto& [bound, index] : order) {
    if (bound >= limit) break;
    loads.use(embeddings[index]);
    if (const std::optional<Division> found = divide(problem, loads, limit)) {
      limit = found->cost * kMargin;
      best = loads.plan(found->counts);
    }
  }
  return best;
}

double FrameSearch::leastBytes(double limit) {
  std::vector<Embedding> embeddings = unbeatenEmbeddings();
  if (embeddings.empty()) return limit;
  const DivisionProblem problem = divisionProblem(frame_, static_cast<int>(model_.layers.size()), 1, 0);
  Needs needs(*this);
  needs.use(cheapestOf(embeddings));
  if (!divide(problem, needs, limit)) return limit;
  for (const Embedding& embedding : embeddings) {
    needs.use(embedding);
    if (const std::optional<Division> found = divide(problem, needs, limit)) limit = found->cost;
  }
  return limit;
}

}  // namespace shardwright::planner
