// Moving a sharded tensor to another mesh of the same ranks.
#include <ATen/core/LegacyTypeDispatch.h>

#include "plugin/comm/exchange.h"
#include "plugin/comm/traffic.h"
#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"
#include "plugin/operators.h"
#include "plugin/tensor/api.h"

namespace shardwright {
namespace {

Coordinates placeOfRank(const Mesh& mesh, int64_t rank) {
  const std::vector<int64_t> members = membersOf(mesh);
  int64_t position = std::ranges::find(members, rank) - members.begin();
  if (position == std::ssize(members))
    refuse("rank ", rank, " is not in mesh ", mesh.name, ". Use meshes that have the same ranks.");
  Coordinates at(mesh.rank());
  for (int a = mesh.rank(); a-- > 0; position /= mesh.axes[a].size)
    at[a] = static_cast<int>(position % mesh.axes[a].size);
  return at;
}

// The ranks that hold one replica between them serve each other, so nothing comes to a rank that has it.
bool shareReplica(const Layout& layout, const Coordinates& first, const Coordinates& second) {
  for (int a = 0; a < layout.mesh().rank(); ++a)
    if (layout[a].isWhole() && first[a] != second[a]) return false;
  return true;
}

// `everyone` is a mesh of one axis, with all the ranks.
Tensor relocate(const Tensor& tensor, const std::string& mesh, const std::string& placements,
                const std::string& everyone) {
  const traffic::Cause cause("shardwright::replan");
  const at::AutoDispatchBelowADInplaceOrView belowAutograd;
  const Axis& all = Mesh::named(everyone).axes.at(0);
  const LayoutPtr from = layoutOf(tensor)->settled();
  const LayoutPtr to = parseLayout(placements, Mesh::named(mesh), from->shape());
  const Tensor piece = obtain(tensor, from);
  const Box have = from->box(from->mesh().here()), need = to->box(to->mesh().here());

  const std::vector<int64_t> ranks = membersOf(all);
  std::vector<Box> outgoing(all.size), incoming(all.size);
  Shape send(all.size), receive(all.size);
  for (int q = 0; q < all.size; ++q) {
    const Coordinates before = placeOfRank(from->mesh(), ranks[q]);
    if (q == all.coordinate || !shareReplica(*from, before, from->mesh().here())) continue;
    send[q] = volume(outgoing[q] = intersect(have, to->box(placeOfRank(to->mesh(), ranks[q]))));
    receive[q] = volume(incoming[q] = intersect(from->box(before), need));
  }
  const Tensor result = emptyInOrder(to->localShape(), tensor.strides(), piece.options());
  if (const Box own = intersect(have, need); volume(own) > 0)
    put(result, need, own, take(piece, have, own), false);
  if (from->hasSplit()) {
    const Tensor arrived = exchangeFlat(pack(piece, have, outgoing, send), all, send, receive, "all_to_all");
    int64_t done = 0;
    for (int q = 0; q < all.size; done += receive[q++])
      if (receive[q] > 0)
        put(result, need, incoming[q], arrived.narrow(0, done, receive[q]).view(sizesOf(incoming[q])), false);
  }
  return wrap(result, to, tensor.strides());
}

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative("relocate(Tensor tensor, str mesh, str placements, str everyone) -> Tensor"), relocate);
}

}  // namespace
}  // namespace shardwright
