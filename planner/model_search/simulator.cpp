#include "planner/model_search/simulator.h"

#include <bit>

#include "plugin/layout/notation.h"

namespace shardwright::model_search {
namespace {

// The caches are keyed by 64 bits of hash alone. A collision would cost a wrong price, never a wrong result.
struct Digest {
  uint64_t value = 0x243F6A8885A308D3U;
  Digest& operator<<(uint64_t word) {
    value = (std::rotl(value, 23) ^ word) * 0x9E3779B97F4A7C15U;
    value ^= value >> 29;
    return *this;
  }
  Digest& operator<<(const Layout* layout) { return *this << std::bit_cast<uint64_t>(layout); }
};

void grow(PassCost& pass, double bytes, double scratch = 0) {
  pass.peak = std::max(pass.peak, pass.growth + std::max(bytes, 0.0) + scratch);
  pass.growth += bytes;
}

LayoutPtr withoutStored(const Layout& layout) {
  Placements placements = layout.placements();
  std::ranges::replace_if(placements, &Placement::stored, Placement{});
  return Layout::make(layout.mesh(), layout.shape(), std::move(placements));
}

}  // namespace

Simulator::Simulator(const Structure& structure, const Mesh& mesh, const Machine& machine)
    : structure_(structure),
      trace_(structure.step),
      mesh_(mesh),
      machine_(machine),
      start_(trace_.tensors.size()) {
  for (const Event& event : structure.events) {
    for (const int number : event.operands)
      if (number >= 0 && start_[number].layout == nullptr)
        start_[number].layout = keep(Layout::whole(mesh, trace_.tensors[number].shape));
  }
  states_ = start_;
}

const Layout* Simulator::keep(const LayoutPtr& layout) {
  layouts_.try_emplace(layout.get(), layout);
  return layout.get();
}

double Simulator::bytesOf(const Layout* layout, int tensor) {
  const auto [entry, fresh] = sizes_.try_emplace(layout);
  if (fresh) entry->second = pieceBytes(*layout, 1);
  return entry->second * static_cast<double>(trace_.tensors[tensor].elementBytes());
}

// Settling a sum settles it for all views of the same memory.
const Layout* Simulator::layoutOf(int tensor) {
  const Layout*& layout = states_[tensor].layout;
  const uint8_t axes = states_[trace_.tensors[tensor].root].settled;
  if (axes == 0 || !layout->hasPending()) return layout;
  const Layout*& settled = settled_[(Digest() << layout << axes).value];
  if (settled == nullptr) {
    Placements placements = layout->placements();
    for (int a = 0; a < mesh_.rank(); ++a)
      if ((axes >> a & 1) != 0 && placements[a].isPending()) placements[a] = {};
    settled = keep(Layout::make(mesh_, layout->shape(), std::move(placements)));
  }
  return layout = settled;
}

const Simulator::Move& Simulator::move(const Layout* from, const Layout* to, int64_t elementBytes) {
  const auto [entry, fresh] = moves_.try_emplace((Digest() << from << to << elementBytes).value);
  Move& found = entry->second;
  if (!fresh) return found;
  found.price = machine_.transfer(*from, *to, static_cast<double>(elementBytes));
  for (int a = 0; a < mesh_.rank(); ++a) {
    if (!(*to)[a].isWhole()) continue;
    if ((*from)[a].isSplit()) found.gathers |= 1 << a;
    if ((*from)[a].isPending()) found.settles |= 1 << a;
    found.fromStored |= (*from)[a].stored;
  }
  if (found.price.seconds > 0) found.bytes = pieceBytes(*to, static_cast<double>(elementBytes));
  return found;
}

const Outcome& Simulator::outcomeOf(const Event& event) {
  const Layout* hint = event.hint < 0 ? nullptr : states_[event.hint].remembered;
  Digest key;
  key << event.subject << hint;
  for (const int number : event.operands) {
    if (number < 0) continue;
    const TensorFacts& facts = trace_.tensors[number];
    key << layoutOf(number)
        << (states_[facts.root].gathered * 4 + (facts.parameter >= 0 ? 2 : 0) +
            (facts.root == number ? 1 : 0));
  }
  if (const auto known = outcomes_.find(key.value); known != outcomes_.end()) return known->second;

  std::vector<OperandFacts> operands;
  for (const int number : event.operands) {
    if (number < 0) {
      operands.push_back({.layout = Layout::whole(mesh_, {}), .number = true});
      continue;
    }
    const TensorFacts& facts = trace_.tensors[number];
    operands.push_back({.layout = layouts_.at(layoutOf(number)),
                        .elementBytes = facts.elementBytes(),
                        .weight = facts.parameter >= 0 ? Weight::Parameter : Weight::Activation,
                        .floating = at::isFloatingType(facts.dtype),
                        .movable = facts.root == number && facts.parameter < 0,
                        .gathered = states_[facts.root].gathered});
  }
  Outcome outcome = foresee(trace_.signatures[event.subject], std::move(operands),
                            hint != nullptr ? layouts_.at(hint) : nullptr, mesh_, machine_);
  for (const auto* list : {&outcome.operands, &outcome.results})
    for (const LayoutPtr& layout : *list)
      if (layout) keep(layout);
  return outcomes_[key.value] = std::move(outcome);
}

LayoutPtr Simulator::decide(int family, Decision& decision) {
  const Family& own = structure_.families[family];
  const Shape& shape = trace_.tensors[trace_.parameters[own.parameter].tensor].shape;
  std::array<std::pair<const Placement*, int>, Mesh::kMaxAxes> followed{};
  Digest key;
  key << family << decision.stored;
  for (int a = 0; a < mesh_.rank(); ++a) {
    int8_t& split = decision.split[a];
    for (const Link& link : own.links) {
      const Placement& other = (*states_[link.other].layout)[a];
      if ((split == Decision::kFollow || split == Decision::kPair) && other.dim == link.otherDim &&
          !other.stored) {
        followed[a] = {&other, link.dim};
        split = Decision::kFollow;
      }
    }
    if (split == Decision::kPair) {
      const auto column = std::ranges::find_if(
          own.options, [&](const SplitOption& o) { return o.column && shape[o.dim] >= mesh_.axes[a].size; });
      split =
          column == own.options.end() ? Decision::kFollow : static_cast<int8_t>(column - own.options.begin());
    }
    key << split << std::bit_cast<uint64_t>(followed[a].first) << followed[a].second;
  }
  const Layout*& known = decided_[key.value];
  if (known != nullptr) return layouts_.at(known);
  if (!own.pinned.empty()) return layouts_.at(known = keep(parseLayout(own.pinned, mesh_, shape)));

  Placements placements(mesh_.rank());
  for (int a = 0; a < mesh_.rank(); ++a)
    if (const auto& [other, dim] = followed[a]; other != nullptr)
      placements[a] = Placement::along(dim, other->split);
  for (int a = 0; a < mesh_.rank(); ++a) {
    if (decision.split[a] < 0) continue;
    const SplitOption& option = own.options[decision.split[a]];
    const bool alone = std::ranges::count(placements, option.dim, &Placement::dim) == 0;
    if (alone || option.ratios.size() == 1)
      placements[a] = Placement::along(
          option.dim, cut(mesh_, a, placements, option.dim, shape[option.dim], option.ratios));
  }
  for (int a = 0; a < mesh_.rank() && product(shape) > 1; ++a)
    if ((decision.stored >> a & 1) != 0 && placements[a].isWhole())
      placements[a] = Placement::along(0, cut(mesh_, a, placements, 0, shape[0]), true);
  return layouts_.at(known = keep(Layout::make(mesh_, shape, std::move(placements))));
}

void Simulator::place(int parameter) {
  const int family = structure_.familyOf[parameter];
  if (!familyLayouts_[family]) familyLayouts_[family] = decide(family, candidate_->families[family]);
  State& state = states_[trace_.parameters[parameter].tensor];
  state.layout = familyLayouts_[family].get();
  state.remembered = state.layout->hasSplit() ? state.layout : nullptr;
}

PassCost& Simulator::passOf(const Event& event) {
  SegmentCost& segment = cost_.segments[event.segment];
  return event.backward ? segment.backward : segment.forward;
}

double Simulator::obtain(int tensor, const Layout* wanted, const Event& event) {
  const Layout* now = layoutOf(tensor);
  if (now == wanted) return 0;
  const TensorFacts& facts = trace_.tensors[tensor];
  const Move& moved = move(now, wanted, facts.elementBytes());
  State& root = states_[facts.root];
  PassCost& pass = passOf(event);
  if (moved.fromStored && facts.parameter >= 0) {
    const bool keeps = candidate_->families[structure_.familyOf[facts.parameter]].keepGathered;
    if (keeps && std::exchange(root.kept, true)) return 0;
    PassCost& paid = keeps ? cost_.segments[event.segment].once : pass;
    paid.background += moved.price.seconds;
    paid.traffic += moved.price.traffic;
    grow(pass, 0, moved.bytes + moved.price.scratch);
    // The next parameter is on its way meanwhile.
    return keeps ? 0 : 2 * moved.bytes;
  }
  const bool shares = moved.gathers != 0 && facts.parameter < 0 && !states_[tensor].detached &&
                      product(facts.shape) == product(trace_.tensors[facts.root].shape);
  if (shares) {
    if (latestGather_ == facts.root && (moved.gathers & ~root.gathered) == 0) return 0;
    root.gathered |= moved.gathers;
    if (!event.backward) root.remembered = root.layout;
    latestGather_ = facts.root;
    grow(pass, -std::exchange(latestBytes_, moved.bytes));
  }
  root.settled |= moved.settles;
  pass.seconds += moved.price.seconds;
  pass.traffic += moved.price.traffic;
  grow(pass, 0, moved.bytes + moved.price.scratch);
  if (shares) grow(pass, moved.bytes);
  return shares || moved.settles != 0 ? 0 : moved.bytes;
}

void Simulator::call(const Event& event) {
  const Outcome& outcome = outcomeOf(event);
  PassCost& pass = passOf(event);
  double held = outcome.price.scratch, made = 0;
  for (size_t k = 0; k < event.operands.size(); ++k)
    if (event.operands[k] >= 0 && outcome.operands[k])
      held += obtain(event.operands[k], outcome.operands[k].get(), event);
  if (outcome.remembers && layoutOf(event.operands[0])->hasSplit())
    states_[event.operands[0]].remembered = layoutOf(event.operands[0]);

  for (size_t k = 0; k < event.results.size() && k < outcome.results.size(); ++k) {
    const int number = event.results[k];
    if (number < 0) continue;
    const TensorFacts& facts = trace_.tensors[number];
    State &state = states_[number], &root = states_[facts.root];
    const bool handedBack = std::ranges::count(event.operands, number) > 0;
    if (handedBack && (facts.root != number || facts.segment < 0)) continue;
    state.layout = outcome.results[k].get();
    state.detached = outcome.isView && (outcome.copies || states_[event.operands[0]].detached);
    if (facts.root != number && !outcome.copies) continue;
    const double bytes = bytesOf(state.layout, number) - (handedBack ? root.bytes : 0);
    if (handedBack) root.settled = 0;
    root.bytes += bytes;
    made += bytes;
  }
  pass.seconds += outcome.price.seconds;
  pass.traffic += outcome.price.traffic;
  grow(pass, made, held);
}

void Simulator::conform(const Event& event) {
  const int parameter = trace_.tensors[event.subject].parameter, gradient = event.operands[0];
  const bool leaf = parameter >= 0 && trace_.parameters[parameter].tensor == event.subject;
  const Layout* own = leaf ? states_[event.subject].layout : states_[event.subject].remembered;
  if (own == nullptr) return;
  const Layout* now = layoutOf(gradient);
  const Layout*& wanted = settled_[(Digest() << now << own << (leaf ? 1 : 0)).value];
  if (wanted == nullptr) {
    Placements placements = now->placements();
    for (int a = 0; a < mesh_.rank() && now->shape() == own->shape(); ++a) {
      const Placement& mine = (*own)[a];
      if (mine.isSplit() ? leaf || placements[a].isPending() : leaf && placements[a].isSplit())
        placements[a] = mine;
    }
    wanted = keep(Layout::make(mesh_, now->shape(), std::move(placements)));
  }
  const TensorFacts& facts = trace_.tensors[gradient];
  const double bytes = bytesOf(wanted, gradient);
  SegmentCost& segment = cost_.segments[event.segment];
  if (wanted != now) {
    const Price& price = move(now, wanted, facts.elementBytes()).price;
    (leaf ? segment.backward.background : segment.backward.seconds) += price.seconds;
    segment.backward.traffic += price.traffic;
    grow(segment.backward, bytes, price.scratch);
    grow(segment.backward, -std::exchange(states_[facts.root].bytes, bytes));
    states_[gradient].layout = wanted;
  }
  if (!leaf) return;
  // From here on the gradient belongs to the parameter, whether autograd copies it or takes it over.
  grow(segment.backward, bytes - std::exchange(states_[facts.root].bytes, 0));
  segment.gradientGrowth += bytes;
  const bool alone = bytes >= static_cast<double>(machine_.backend().aloneBytes);
  if (wanted->hasPending() && !alone) segment.pendingGradients += bytes;
  for (int a = 0; a < mesh_.rank(); ++a) {
    if (!(*wanted)[a].isPending()) continue;
    const double bucket = alone ? bytes : static_cast<double>(kBucketBytes);
    const Price price = machine_.collective(planner::Collective::kAllReduce, a, bucket);
    segment.once.background += price.seconds * bytes / bucket;
    segment.once.traffic += price.traffic * bytes / bucket;
  }
}

void Simulator::countParameters() {
  for (int f = 0; f < std::ssize(familyLayouts_); ++f)
    if (!familyLayouts_[f]) familyLayouts_[f] = decide(f, candidate_->families[f]);
  for (size_t p = 0; p < trace_.parameters.size(); ++p) {
    const bool shared = structure_.homeOf[p] == Home::All;
    const int segment = structure_.segmentOf[p], family = structure_.familyOf[p];
    if (!shared && structure_.standIn[segment] != segment) continue;
    SegmentCost& home = shared ? cost_.shared : cost_.segments[segment];
    const Layout& layout = *familyLayouts_[family];
    const double bytes = bytesOf(&layout, trace_.parameters[p].tensor);
    home.parameters += bytes;
    if (std::ranges::any_of(layout.placements(), &Placement::stored)) {
      const Layout*& gathered = settled_[(Digest() << &layout).value];
      if (gathered == nullptr) gathered = keep(withoutStored(layout));
      const double whole = bytesOf(gathered, trace_.parameters[p].tensor);
      const bool kept = candidate_->families[family].keepGathered;
      if (kept) home.parameters += whole;
      if (machine_.backend().bundles) home.bundled += kept ? whole / 2 : whole;
    }
    if (!structure_.trained[p]) continue;
    home.gradients += bytes;
    home.largest = std::max(home.largest, bytes);
    home.once.seconds += machine_.updateSeconds(bytes);
  }
}

const StepCost& Simulator::run(Candidate& candidate) {
  candidate_ = &candidate;
  states_ = start_;
  familyLayouts_.assign(structure_.families.size(), nullptr);
  cost_ = {std::vector<SegmentCost>(trace_.segments.size())};
  latestGather_ = -1;
  latestBytes_ = 0;
  for (size_t k = 0; k < trace_.inputs.size(); ++k) {
    const int number = trace_.inputs[k].tensor;
    const auto elementBytes = static_cast<double>(trace_.tensors[number].elementBytes());
    states_[number].layout = keep(candidate.inputs[k]);
    cost_.inputBytes += static_cast<double>(candidate.inputs[k]->numel()) * elementBytes;
    if (candidate.inputs[k]->hasSplit()) cost_.inputBytes += pieceBytes(*candidate.inputs[k], elementBytes);
  }
  for (const Event& event : structure_.events) {
    switch (event.kind) {
      case Event::Kind::Operator:
        call(event);
        break;
      case Event::Kind::Gradient:
        conform(event);
        break;
      case Event::Kind::Place:
        place(event.subject);
        break;
      case Event::Kind::Free:
        grow(passOf(event), -std::exchange(states_[event.subject].bytes, 0));
        break;
    }
  }
  countParameters();
  for (size_t s = 0; s < trace_.segments.size(); ++s) {
    SegmentCost& segment = cost_.segments[s];
    if (structure_.standIn[s] != s) {
      segment = cost_.segments[structure_.standIn[s]];
    } else {
      for (const int output : trace_.segments[s].outputs)
        if (const Layout* layout = states_[output].layout) segment.outputBytes += bytesOf(layout, output);
    }
    segment.isBlock = !trace_.segments[s].block.empty();
    segment.canCut = structure_.canCut[s];
  }
  work_ += std::ssize(structure_.events) + 50;
  return cost_;
}

}  // namespace shardwright::model_search
