// How the simulator turns a candidate's decisions into the parameters' layouts, and what those hold.
#include "planner/model_search/simulator.h"
#include "plugin/layout/notation.h"

namespace shardwright::model_search {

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
    home.largestPiece = std::max(home.largestPiece, bytes);
    if (std::ranges::any_of(layout.placements(), &Placement::stored)) {
      const Layout*& gathered = settled_[(Digest() << &layout).value];
      if (gathered == nullptr) gathered = keep(gatheredOn(layout, 0xFF, true));
      const double whole = bytesOf(gathered, trace_.parameters[p].tensor);
      const bool kept = candidate_->families[family].keepGathered;
      if (kept) home.parameters += whole;
      if (machine_.backend().bundles) home.bundled += kept ? whole / 2 : whole;
    }
    if (!structure_.trained[p]) continue;
    home.gradients += bytes;
    home.largest = std::max(home.largest, bytes);
    home.once.seconds += machine_.updateSeconds(
        bytes, static_cast<double>(trace_.tensors[trace_.parameters[p].tensor].elementBytes()));
  }
}

}  // namespace shardwright::model_search
