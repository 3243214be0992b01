#include "plugin/tensor/local_map.h"

#include "plugin/comm/recording.h"
#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"
#include "plugin/tensor/from_pieces.h"

namespace shardwright {
namespace {

LayoutPtr gradientLayout(const Layout& layout, at::IntArrayRef dividedAxes) {
  Placements placements = layout.settled()->placements();
  for (const int64_t a : dividedAxes)
    if (layout[static_cast<int>(a)].isWhole()) placements.at(a) = Placement::pending();
  return Layout::make(layout.mesh(), layout.shape(), std::move(placements));
}

// The word "S0" also stands for the uneven cuts that pieces of unequal length have. If all the inputs that
// name a cut of one size already have the same one, they stay as they are.
void keepCommonCuts(at::TensorList tensors, const std::vector<std::string>& placements,
                    std::vector<LayoutPtr>& layouts) {
  const Mesh& mesh = layouts[0]->mesh();
  std::vector<LayoutPtr> kept;
  for (size_t k = 0; k < tensors.size(); ++k) {
    const LayoutPtr now = pieceOn(tensors[k], mesh).layout;
    const bool plainWords = placements[k].find_first_of("/[zZ") == std::string::npos;
    Placements mixed = layouts[k]->placements();
    for (int a = 0; a < mesh.rank(); ++a) {
      if (!mixed[a].isSplit()) continue;
      if (!plainWords || (*now)[a].dim != mixed[a].dim || !now->isContiguousAlong(mixed[a].dim)) return;
      mixed[a] = (*now)[a];
      const std::vector<Run> runs = mixed[a].split.pattern();
      const auto agrees = [&](const LayoutPtr& other) {
        return !(*other)[a].isSplit() || (*other)[a].split == mixed[a].split;
      };
      if (!std::ranges::is_sorted(runs, {}, &Run::owner) || !std::ranges::all_of(kept, agrees)) return;
    }
    kept.push_back(Layout::make(mesh, now->shape(), std::move(mixed)));
  }
  layouts = std::move(kept);
}

}  // namespace

MappedInputs enterLocal(at::TensorList tensors, const Mesh& mesh,
                        const std::vector<std::string>& placements) {
  if (tensors.empty() || tensors.size() != placements.size())
    refuse("local_map needs one placement for each tensor. Correct inputs=.");
  std::vector<LayoutPtr> layouts;
  for (size_t k = 0; k < tensors.size(); ++k) {
    if (isSharded(tensors[k]) && &valueOf(tensors[k]).lastLayout()->mesh() != &mesh)
      refuse(
          "local_map has inputs on different meshes. Move one with sw.shard(sw.full(x), mesh, placements).");
    layouts.push_back(parseLayout(placements[k], mesh, tensors[k].sizes().vec()));
  }
  keepCommonCuts(tensors, placements, layouts);

  MappedInputs mapped;
  for (int a = 0; a < mesh.rank(); ++a)
    if (std::ranges::any_of(layouts, [&](const LayoutPtr& layout) { return !(*layout)[a].isWhole(); }))
      mapped.dividedAxes.push_back(a);
  for (size_t k = 0; k < tensors.size(); ++k) {
    const bool fits = isSharded(tensors[k]) && layoutOf(tensors[k]) == layouts[k];
    // The function may write to its piece through a pointer, so no later operator shares an earlier gather.
    if (Record* record = fits ? &valueOf(tensors[k]).record() : nullptr;
        record != nullptr && record->weight != Weight::Parameter && record->gathered != 0 && !isRecording())
      ++record->writes;
    mapped.pieces.push_back(local(fits ? tensors[k] : moved(tensors[k], layouts[k]),
                                  gradientLayout(*layouts[k], mapped.dividedAxes)));
  }
  return mapped;
}

Tensor leaveLocal(const Tensor& piece, const Mesh& mesh, const std::string& placements,
                  at::IntArrayRef dividedAxes) {
  const std::vector<Word> words = parseWords(placements, mesh, piece.dim());
  const bool split = std::ranges::count(words, Placement::Kind::Split, &Word::kind) > 0;
  const LayoutPtr layout = [&] {
    const Unrecorded shapesStay;
    return split ? join(piece, mesh, placements, {"an output of local_map", std::nullopt, false}).layout
                 : parseLayout(placements, mesh, piece.sizes().vec());
  }();
  Tensor result = fromLocal(piece, layout, gradientLayout(*layout, dividedAxes));
  valueOf(result).record().pinned = false;
  return layout->numel() == 1 && !layout->isWhole() ? moved(result, Layout::whole(mesh, layout->shape()))
                                                    : result;
}

}  // namespace shardwright
