#include "plugin/rules/choose.h"

namespace shardwright {
namespace {

// Compared in this order: needing any transfer, moving parameters, moving other leaves, and bytes.
struct Cost {
  bool transfers = false;
  int parameters = 0, leaves = 0;
  double bytes = 0;
  auto operator<=>(const Cost&) const = default;
};

// The bytes that a rank receives, as a share of the tensor's.
double shareMoved(const Placement& from, const Placement& to, double ranks) {
  if (from.isWhole() || from.matches(to) || (from.holder() >= 0 && from.holder() == to.holder())) return 0;
  const double others = (ranks - 1) / ranks;
  if (from.isPending()) return to.isWhole() ? 2 * others : others;
  if (!to.isSplit() || to.soleHolder() >= 0) return others;
  return (from.dim == to.dim ? from.split.disagreement(to.split) : others) / ranks;
}

class AxisChooser {
 public:
  AxisChooser(const Rule& rule, const std::vector<OperandFacts>& facts, const Placements& chosen, int axis)
      : rule_(rule),
        facts_(facts),
        chosen_(chosen),
        axis_(axis),
        ranks_(facts[0].layout->mesh().axes[axis].size) {}

  Placement best() const {
    const std::vector<Placement> options = candidates();
    if (options.size() == 1) return options[0];
    return std::ranges::min(options, {}, [&](const Placement& option) { return cost(option); });
  }

  Placement target(size_t k, const Placement& option) const {
    const Operand& operand = rule_.operands()[k];
    const Placement& now = current(k);
    const bool unread = operand.linearity == Linearity::Unread;
    if (option.isPending())
      return now.isPending() || operand.linearity == Linearity::Term ? option : Placement{};
    if (option.isWhole()) return unread && now.isPending() ? now : option;
    const int d = dimOf(operand.dims, option.dim);
    if (d < 0 && option.holder() >= 0 && now.isSplit() && !now.stored && !facts_[k].written &&
        canRunAlone(option.dim))
      return now.holder() == option.holder() ? now
                                             : Placement::heldBy(option.holder(), now.dim, now.split.size());
    if (d < 0) {
      const bool summed =
          rule_.allFactors()[option.dim].sums() && dimOf(rule_.result(0).dims, option.dim) < 0;
      return operand.addend && summed ? Placement::pending() : Placement{};
    }
    if (!operand.dims[d].loose) {
      Placement wanted = Placement::along(d, option.split.scaled(operand.dims[d].inner));
      return now.matches(wanted) ? now : wanted;
    }
    if (now.isWhole() || now.dim == d) return now;
    return Placement::along(d, Split::chunk(operand.shape[d], ranks_));
  }

  Placement scatter(const Placement& option) const {
    const Dims &dims = rule_.operands()[rule_.lendsSplit].dims, &result = rule_.result(0).dims;
    const Placement& lent = current(rule_.lendsSplit);
    const bool sums =
        option.isSplit() && rule_.allFactors()[option.dim].sums() && dimOf(result, option.dim) < 0;
    if (!sums || !lent.isSplit() || lent.stored || lent.dim >= std::ssize(dims) || dims[lent.dim].factor < 0)
      return {};
    const int d = dimOf(result, dims[lent.dim].factor);
    return d < 0 ? Placement{} : Placement::along(d, lent.split);
  }

 private:
  const Placement& current(size_t k) const { return (*facts_[k].layout)[axis_]; }

  void propose(std::vector<Placement>& options, const Dims& dims, const Placement& placement) const {
    if (!placement.isSplit() || placement.dim >= std::ssize(dims)) return;
    const Dim& dim = dims[placement.dim];
    if (dim.factor < 0 || !rule_.canSplit(dim.factor)) return;
    // A rank alone on its axis has nobody to exchange with, and the plain kernel is faster than the hook.
    if (ranks_ == 1 && rule_.allFactors()[dim.factor].kind == Factor::Kind::Exchange) return;
    // A hint may have been left for another operator of the same backward formula.
    if (!dim.loose && placement.split.size() != rule_.allFactors()[dim.factor].size * dim.inner) return;
    const Split split = placement.split.coarsened(dim.inner).value_or(
        Split::chunk(placement.split.size() / dim.inner, ranks_));
    Placement option = Placement::along(dim.factor, split, placement.stored);
    if (std::ranges::count(options, option) == 0) options.push_back(std::move(option));
  }

  bool isFree(const Dim& dim) const {
    return dim.factor >= 0 && !dim.loose && rule_.allFactors()[dim.factor].kind == Factor::Kind::Free &&
           rule_.allFactors()[dim.factor].size > 0 && rule_.canSplit(dim.factor);
  }

  // Whether a rank without an index of the factor does nothing, and so needs none of the operands.
  bool canRunAlone(int factor) const {
    return ranks_ > 1 && isFree({factor}) && !rule_.across && !rule_.runsOnEmpty && !rule_.padsEmpty &&
           std::ranges::none_of(rule_.results(), &Result::independent);
  }

  // An operand that one rank holds, such as one expert's weight, draws the whole call to that rank. Returns
  // whether that takes the place of the operand's own split.
  bool proposeHolder(std::vector<Placement>& options, size_t k) const {
    const Placement& now = current(k);
    const Dims &dims = rule_.operands()[k].dims, &result = rule_.result(0).dims;
    const Dim own = now.dim >= 0 && now.dim < std::ssize(dims) ? dims[now.dim] : Dim{};
    const auto first = std::ranges::find_if(result, [&](const Dim& dim) {
      return isFree(dim) && (dimOf(dims, dim.factor) >= 0 || (!facts_[k].written && canRunAlone(dim.factor)));
    });
    if (ranks_ == 1 || now.soleHolder() < 0 || own.loose || first == result.end()) return false;
    if (isFree(own) && dimOf(dims, first->factor) >= 0) return false;
    // What is added to would follow each holder in turn.
    if (splitsSum(k) && std::ranges::any_of(rule_.operands(), &Operand::addend)) return false;
    options.push_back(Placement::heldBy(now.holder(), first->factor, rule_.allFactors()[first->factor].size));
    return true;
  }

  // An `F` tensor keeps its split among tensors of its own shape and factors, as in an optimizer step.
  bool amongItsKind(size_t k) const {
    for (size_t other = 0; other < facts_.size(); ++other) {
      const bool alike = facts_[other].layout->shape() == facts_[k].layout->shape() &&
                         std::ranges::equal(rule_.operands()[other].dims, rule_.operands()[k].dims, {},
                                            &Dim::factor, &Dim::factor);
      if (!alike && facts_[other].layout->numel() != 1) return false;
    }
    return true;
  }

  // For an operand that is split where it must be whole: an all-to-all is cheaper than a gather.
  void proposeAnotherDim(std::vector<Placement>& options, size_t k) const {
    for (const Dim& dim : rule_.operands()[k].dims) {
      if (dim.factor < 0 || dim.loose || !rule_.canSplit(dim.factor)) continue;
      const Factor& factor = rule_.allFactors()[dim.factor];
      const bool taken = std::ranges::count(chosen_, dim.factor, &Placement::dim) > 0 ||
                         facts_[k].layout->splits(dimOf(rule_.operands()[k].dims, dim.factor));
      if (factor.kind != Factor::Kind::Free || factor.size < ranks_ || taken) continue;
      options.push_back(Placement::along(dim.factor, Split::chunk(factor.size, ranks_)));
      return;
    }
  }

  bool sumsCanPass() const {
    int terms = 0, multipliers = 0;
    int64_t largest = 0, largestPending = 0, widestWhole = 0, widestSum = 0;
    for (size_t k = 0; k < facts_.size(); ++k) {
      const OperandFacts& facts = facts_[k];
      const Linearity linearity = rule_.operands()[k].linearity;
      largest = std::max(largest, facts.layout->numel());
      if (current(k).isSplit()) return false;
      if (current(k).isWhole()) {
        const bool fixed = facts.number || (facts.written && !facts.movable);
        if (fixed && (linearity == Linearity::Term || facts.written)) return false;
        if (facts.written && linearity != Linearity::Term) return false;
        if (facts.floating && facts.layout->numel() > 1)
          widestWhole = std::max(widestWhole, facts.elementBytes);
        continue;
      }
      if (!facts.floating || (linearity != Linearity::Term && linearity != Linearity::Multiplier))
        return false;
      ++(linearity == Linearity::Term ? terms : multipliers);
      largestPending = std::max(largestPending, facts.layout->numel());
      widestSum = std::max(widestSum, facts.sumBytes > 0 ? facts.sumBytes : facts.elementBytes);
    }
    // A sum that is broadcast or widened would cost more to settle afterwards.
    return largestPending == largest && widestWhole <= widestSum &&
           (terms > 0 ? multipliers == 0 : multipliers == 1);
  }

  std::vector<Placement> candidates() const {
    std::vector<Placement> options;
    if (rule_.hint()) propose(options, rule_.result(0).dims, (*rule_.hint())[axis_]);
    for (size_t k = 0; k < facts_.size(); ++k)
      if ((!current(k).stored || amongItsKind(k)) && !proposeHolder(options, k))
        propose(options, rule_.operands()[k].dims, current(k));
    for (size_t k = 0; k < facts_.size() && options.empty(); ++k)
      if (current(k).isSplit() && !current(k).stored && facts_[k].layout->shape()[current(k).dim] > 1)
        proposeAnotherDim(options, k);
    if (sumsCanPass()) options.push_back(Placement::pending());
    options.emplace_back();
    return options;
  }

  // What it will cost to settle the results that the option leaves pending.
  double pendingBytes(const Placement& option) const {
    if (!option.isSplit() || !rule_.allFactors()[option.dim].sums()) return 0;
    double bytes = 0;
    for (const Result& result : rule_.results()) {
      if (result.independent || dimOf(result.dims, option.dim) >= 0) continue;
      auto size = static_cast<double>(facts_[0].elementBytes);
      for (const Dim& dim : result.dims)
        if (dim.factor >= 0) size *= static_cast<double>(rule_.allFactors()[dim.factor].size * dim.inner);
      bytes += size * shareMoved(Placement::pending(), {}, ranks_);
    }
    return bytes;
  }

  bool splitsSum(size_t k) const {
    const Dims& dims = rule_.operands()[k].dims;
    const int d = current(k).dim;
    return d >= 0 && d < std::ssize(dims) && dims[d].factor >= 0 && rule_.allFactors()[dims[d].factor].sums();
  }

  // If both operands split the sum, the weight is whole, and nothing else gathers either of them.
  bool isGatheredAnyway(size_t k) const {
    return rule_.sharesGathers && facts_[k].inBackward && splitsSum(k) && !splitsSum(facts_.size() - 1 - k);
  }

  Cost cost(const Placement& option) const {
    Cost total;
    for (size_t k = 0; k < facts_.size(); ++k) {
      const OperandFacts& facts = facts_[k];
      const Placement &from = current(k), to = target(k, option);
      if (from.stored && to.isWhole() && !amongItsKind(k)) continue;
      double share = rule_.operands()[k].linearity == Linearity::Unread && from.isPending()
                         ? 0
                         : shareMoved(from, to, ranks_);
      if (facts.written && !facts.movable && !from.isPending()) share += shareMoved(to, from, ranks_);
      if (share == 0 || facts.layout->numel() == 0) continue;
      total.transfers = true;
      if (from.isSplit() && facts.weight != Weight::Activation)
        ++(facts.weight == Weight::Parameter ? total.parameters : total.leaves);
      const bool shared = from.isSplit() && to.isWhole() && !facts.written &&
                          ((facts.gathered >> axis_ & 1) != 0 || isGatheredAnyway(k));
      if (!shared) total.bytes += share * static_cast<double>(facts.layout->numel() * facts.elementBytes);
    }
    // A result that the hint splits is scattered at once, so leaving it pending saves no transfer.
    const bool scattered = rule_.hint() && (*rule_.hint())[axis_].isSplit() && !(*rule_.hint())[axis_].stored;
    // A weight's gradient is summed with the others. To gather its factors would repeat the work on all
    // ranks.
    const bool joinsOthers = rule_.sharesGathers && facts_[0].inBackward && splitsSum(0) && splitsSum(1);
    const double pending = joinsOthers && !scattered ? 0 : pendingBytes(option);
    total.transfers |= scattered && pending > 0;
    if (total.transfers) total.bytes += scattered ? pending / 2 : pending;
    return total;
  }

  const Rule& rule_;
  const std::vector<OperandFacts>& facts_;
  const Placements& chosen_;
  int axis_, ranks_;
};

}  // namespace

Choice choose(const Rule& rule, const std::vector<OperandFacts>& facts) {
  const Mesh& mesh = facts[0].layout->mesh();
  Choice choice;
  std::vector<Placements> targets(facts.size());
  for (int a = 0; a < mesh.rank(); ++a) {
    const AxisChooser chooser(rule, facts, choice.factors, a);
    Placement option = chooser.best();
    for (size_t k = 0; k < facts.size(); ++k) targets[k].push_back(chooser.target(k, option));
    if (rule.lendsSplit >= 0) choice.scatters.push_back(chooser.scatter(option));
    choice.factors.push_back(std::move(option));
  }
  for (size_t k = 0; k < facts.size(); ++k) {
    const LayoutPtr& now = facts[k].layout;
    choice.operands.push_back(targets[k] == now->placements() ? now
                                                              : Layout::make(mesh, now->shape(), targets[k]));
  }
  return choice;
}

}  // namespace shardwright
