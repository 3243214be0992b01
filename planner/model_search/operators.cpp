#include "planner/model_search/operators.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/dispatch/traits.h"
#include "plugin/tensor/tensor.h"

namespace shardwright::model_search {
namespace {

// A hook that exchanges statistics makes this many more passes over its operand than the plain kernel.
constexpr double kHookPasses = 3, kHookKernels = 12;

// A split that was made for another size is cut afresh.
LayoutPtr fitted(const Mesh& mesh, const Shape& shape, Placements placements) {
  Placements done(placements.size());
  for (int a = 0; a < mesh.rank(); ++a) {
    Placement& own = placements[a];
    if (own.isSplit() && (own.dim >= std::ssize(shape) || product(shape) <= 1)) own = {};
    if (own.isPending() && product(shape) == 1) own = {};
    if (own.isSplit() && own.split.size() != shape[own.dim])
      own.split = cut(mesh, a, done, own.dim, shape[own.dim]);
    done[a] = own;
  }
  return Layout::make(mesh, shape, std::move(placements));
}

class Foresight {
 public:
  Foresight(const Signature& signature, std::vector<OperandFacts> facts, const LayoutPtr& hint,
            const Mesh& mesh, const Machine& machine)
      : signature_(signature),
        traits_(traitsOf(signature.call.op)),
        facts_(std::move(facts)),
        mesh_(mesh),
        machine_(machine),
        hint_(traits_.entry != nullptr && traits_.entry->hinted ? hint : nullptr) {}

  Outcome run() {
    const Entry* entry = traits_.entry;
    const bool whole =
        !hint_ && std::ranges::all_of(facts_, [](const auto& f) { return f.layout->isWhole(); });
    outcome_.remembers = entry != nullptr && entry->remembered && !whole;
    if (traits_.isView || (entry != nullptr && entry->view)) {
      asView(whole);
      return outcome_;
    }
    if (!whole && entry != nullptr && entry->steps.empty()) {
      byKernel();
    } else if (whole || !byRule()) {
      onWholes();
    }
    outcome_.price += machine_.compute(signature_, outcome_.operands, outcome_.results);
    if (signature_.name.ends_with("_like") || signature_.name.starts_with("new_"))
      outcome_.operands[0] = nullptr;
    return outcome_;
  }

 private:
  template <class Place>
  void placeResults(const Place& place) {
    for (size_t k = 0; k < signature_.results.size(); ++k) {
      const auto& result = signature_.results[k];
      outcome_.results.push_back(result ? fitted(mesh_, result->shape, place(k, result->shape)) : nullptr);
    }
  }

  void onWholes() {
    for (const OperandFacts& facts : facts_)
      outcome_.operands.push_back(Layout::whole(mesh_, facts.layout->shape()));
    placeResults([&](size_t, const Shape&) { return Placements(mesh_.rank()); });
  }

  void asView(bool whole) {
    outcome_.isView = true;
    outcome_.price.seconds = machine_.isHost ? machine_.streamSeconds(0) / 2 : 0;
    outcome_.operands.resize(facts_.size());
    const LayoutPtr& source = facts_[0].layout;
    if (whole || traits_.entry == nullptr || !traits_.entry->view || traits_.entry->viewsStorage) {
      return placeResults([&](size_t, const Shape& shape) {
        if (shape == source->shape()) return source->placements();
        if (!whole) outcome_.operands[0] = Layout::whole(mesh_, source->shape());
        return Placements(mesh_.rank());
      });
    }
    const at::AutoDispatchBelowADInplaceOrView belowAutograd;
    const Call call{traits_.reshapesInPlace ? *traits_.functional : traits_.op, signature_.call.args};
    const ViewPlanPtr plan = planView(*traits_.entry, call, source, false, hint_);
    for (const ViewRule::Output& output : plan->outputs) outcome_.results.push_back(output.layout);
    if (!plan->read || plan->outputs.empty()) return;
    outcome_.copies = true;
    const Layout& result = *outcome_.results[0];
    const double bytes = pieceBytes(result, static_cast<double>(facts_[0].elementBytes)) *
                         static_cast<double>(plan->outputs.size());
    for (int a = 0; a < mesh_.rank(); ++a) {
      if (!(*source)[a].isSplit()) continue;
      const bool gathers = result[a].isWhole();
      if (gathers || result.hasSplit())
        outcome_.price += machine_.collective(
            gathers ? planner::Collective::kAllGather : planner::Collective::kAllToAll, a, bytes);
    }
  }

  // Kernels have no rule to read. Nearly all give their result the layout of their first operand.
  void byKernel() {
    const std::string& name = signature_.name;
    for (const OperandFacts& facts : facts_) outcome_.operands.push_back(facts.layout);
    if (name == "copy_") {
      const bool adopts = facts_[0].movable && facts_[0].layout->shape() == facts_[1].layout->shape();
      const LayoutPtr layout = facts_[adopts ? 1 : 0].layout;
      outcome_.operands = {
          layout, layout->shape() == facts_[1].layout->shape() ? layout : facts_[1].layout->settled()};
      return outcome_.results.push_back(layout);
    }
    const bool spreads = name == "slice_backward" || name == "select_backward";
    if (!spreads) outcome_.operands[0] = facts_[0].layout->settled();
    const Layout& first = *outcome_.operands[0];
    placeResults([&](size_t, const Shape& shape) {
      Placements placements = first.placements();
      if (name.starts_with("new_") ? shape != first.shape() : !spreads && std::ssize(shape) != first.dims())
        return Placements(mesh_.rank());
      for (int a = 0; a < mesh_.rank(); ++a) {
        Placement& own = placements[a];
        if (name == "select_backward" && own.dim >= signature_.call.dim("dim", std::ssize(shape))) ++own.dim;
        if (hint_ && hint_->shape() == shape && (*hint_)[a].isSplit() &&
            (own.isWhole() || own.dim == (*hint_)[a].dim))
          own = (*hint_)[a];
      }
      return placements;
    });
    for (int a = 0; a < mesh_.rank() && name == "roll"; ++a) {
      const Shape dims = signature_.call.ints("dims"), shifts = signature_.call.ints("shifts");
      for (size_t k = 0; k < dims.size(); ++k)
        if (first[a].dim == c10::maybe_wrap_dim(dims[k], first.dims()))
          exchangeRows(a, 0, std::abs(shifts[k]));
    }
  }

  void exchangeRows(int axis, size_t operand, int64_t rows) {
    const Layout& layout = *outcome_.operands[operand];
    const int64_t own =
        layout[axis].isSplit() ? std::max<int64_t>(largestPiece(layout)[layout[axis].dim], 1) : 1;
    const double bytes = pieceBytes(layout, static_cast<double>(facts_[operand].elementBytes));
    const double share = static_cast<double>(std::min(rows, own)) / static_cast<double>(own);
    outcome_.price += machine_.collective(planner::Collective::kAllToAll, axis, 2 * share * bytes);
    outcome_.price += {machine_.streamSeconds(2 * bytes), 0, bytes};
  }

  void exchangeForAttention(int axis) {
    const int ranks = mesh_.axes[axis].size;
    const size_t key = signature_.name.ends_with("backward") ? 2 : 1;
    const bool byHeads = outcome_.operands[key]->localShape()[1] % ranks == 0;
    const auto elementBytes = static_cast<double>(facts_[key].elementBytes);
    const auto send = [&](const LayoutPtr& layout) {
      if (!layout || layout->dims() != 4) return;
      const double bytes = pieceBytes(*layout, elementBytes);
      outcome_.price += byHeads ? machine_.collective(planner::Collective::kAllToAll, axis, bytes)
                                : machine_.collective(planner::Collective::kAllGather, axis, bytes * ranks);
    };
    // Backward finds all but the incoming gradient saved by heads.
    const bool saved = byHeads && signature_.backward;
    std::for_each_n(outcome_.operands.begin(), saved ? 1 : outcome_.operands.size(), send);
    std::ranges::for_each(outcome_.results, send);
  }

  // Every element stays with its owner, which is how a fused projection's gradient gets its groups back.
  void concatenate(int axis) {
    LayoutPtr& result = outcome_.results[0];
    const int dim = (*result)[axis].dim;
    std::vector<Split> splits;
    for (const LayoutPtr& part : outcome_.operands) {
      if (dim < 0 || part->dims() != result->dims()) continue;
      const Placement& own = (*part)[axis];
      splits.push_back(own.dim == dim ? own.split : Split::chunk(part->shape()[dim], mesh_.axes[axis].size));
    }
    if (dim >= 0) result = result->with(axis, Placement::along(dim, Split::concatenate(splits)));
  }

  // What the hook of a rule does when the axis splits a window, or a dim that statistics span.
  void exchange(int axis, bool loose) {
    if (isAttention(signature_)) return loose ? exchangeForAttention(axis) : void();
    if (signature_.name == "cat") return concatenate(axis);
    const auto largest = static_cast<size_t>(
        std::ranges::max_element(facts_, {}, [](const auto& f) { return f.layout->numel(); }) -
        facts_.begin());
    const double bytes =
        pieceBytes(*outcome_.operands[largest], static_cast<double>(facts_[largest].elementBytes));
    if (loose) {
      const Call& call = signature_.call;
      const int64_t window = call.given("weight")        ? call.tensor("weight").size(-1)
                             : call.given("kernel_size") ? call.ints("kernel_size").front()
                                                         : 2;
      for (int pass = signature_.backward ? 2 : 1; pass > 0 && window > 1; --pass)
        exchangeRows(axis, signature_.backward && facts_.size() > 1 ? 1 : 0, window / 2);
      return;
    }
    const Layout& layout = *outcome_.operands[largest];
    const double line =
        layout[axis].isSplit() ? static_cast<double>(largestPiece(layout)[layout[axis].dim]) : 1;
    const bool perChannel = signature_.name.find("batch_norm") != std::string::npos;
    const bool single = signature_.name.starts_with("nll_loss");
    const double statistics = single       ? 8
                              : perChannel ? 8.0 * static_cast<double>(layout.shape()[1])
                                           : 2 * bytes / std::max(line, 1.0);
    outcome_.price += machine_.collective(planner::Collective::kAllReduce, axis, statistics);
    outcome_.price += {kHookKernels * machine_.streamSeconds(single ? 0 : kHookPasses * bytes / kHookKernels),
                       0, single ? 0 : bytes};
  }

  bool byRule() {
    // Some rules ask how their operands are split.
    Call call = signature_.call;
    size_t k = 0;
    for (IValue& value : call.args)
      mapTensors(value, [&](const Tensor& ghost) {
        const OperandFacts& facts = facts_[k++];
        if (!facts.layout->hasSplit()) return ghost;
        Tensor sharded = wrap(c10::make_intrusive<Value>(Piece{ghost, facts.layout}, ghost.strides(), 0));
        if (ghost.requires_grad()) sharded.set_requires_grad(true);
        return sharded;
      });
    const std::optional<Rule> rule = ruleFor(call, hint_);
    if (!rule) return false;
    for (k = 0; k < facts_.size(); ++k) {
      facts_[k].written = traits_.written[rule->operands()[k].arg] && !rule->operands()[k].untouched;
      facts_[k].movable &= facts_[k].written;
      facts_[k].inBackward = signature_.backward;
    }
    const Choice choice = choose(*rule, facts_);
    outcome_.operands = choice.operands;
    placeResults([&](size_t r, const Shape& shape) {
      const Result& result = rule->result(r);
      Placements placements(mesh_.rank());
      for (int a = 0; a < mesh_.rank() && result.dims.size() <= shape.size(); ++a) {
        const Placement& option = choice.factors[a];
        if (const int d = option.isSplit() ? dimOf(result.dims, option.dim) : -1; d >= 0) {
          placements[a] = Placement::along(d, option.split.scaled(result.dims[d].inner), option.stored);
        } else if (!result.independent &&
                   (option.isPending() || (option.isSplit() && rule->allFactors()[option.dim].sums()))) {
          placements[a] = Placement::pending();
          if (product(shape) == 1)
            outcome_.price += machine_.collective(planner::Collective::kAllReduce, a, 4);
        }
      }
      return placements;
    });
    for (int a = 0; a < std::ssize(choice.scatters); ++a) {
      if (!choice.scatters[a].isSplit() || !(*outcome_.results[0])[a].isPending()) continue;
      const LayoutPtr pending =
          std::exchange(outcome_.results[0], outcome_.results[0]->with(a, choice.scatters[a]));
      outcome_.price += machine_.transfer(*pending, *outcome_.results[0],
                                          static_cast<double>(signature_.results[0]->elementBytes()));
    }
    for (int a = 0; a < mesh_.rank(); ++a) {
      const Placement& option = choice.factors[a];
      if (!option.isSplit()) continue;
      const bool loose = std::ranges::any_of(rule->operands(), [&](const Operand& operand) {
        const int d = dimOf(operand.dims, option.dim);
        return d >= 0 && operand.dims[d].loose;
      });
      if (loose || rule->allFactors()[option.dim].kind == Factor::Kind::Exchange) exchange(a, loose);
    }
    return true;
  }

  const Signature& signature_;
  const Traits& traits_;
  std::vector<OperandFacts> facts_;
  const Mesh& mesh_;
  const Machine& machine_;
  LayoutPtr hint_;
  Outcome outcome_;
};

}  // namespace

bool isProduct(const Signature& signature) {
  constexpr std::array<std::string_view, 7> kNames{
      "mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "convolution", "convolution_backward"};
  return std::ranges::count(kNames, signature.name) > 0;
}

bool isAttention(const Signature& signature) {
  return signature.name.starts_with("_scaled_dot_product_") && signature.call.given("key");
}

std::optional<Rule> ruleFor(const Call& call, const LayoutPtr& hint) {
  const Entry* entry = traitsOf(call.op).entry;
  if (entry == nullptr || entry->steps.empty()) return std::nullopt;
  Rule rule(call, hint);
  try {
    for (const auto& build : entry->steps) build(rule);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  return rule.finish() ? std::optional(std::move(rule)) : std::nullopt;
}

Outcome foresee(const Signature& signature, std::vector<OperandFacts> facts, const LayoutPtr& hint,
                const Mesh& mesh, const Machine& machine) {
  return Foresight(signature, std::move(facts), hint, mesh, machine).run();
}

}  // namespace shardwright::model_search
