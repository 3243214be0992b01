#include "plugin/comm/exchange.h"

#include "plugin/comm/collectives.h"
#include "plugin/comm/in_flight.h"

namespace shardwright {
namespace {

// A backend that bundles would rather send this share more than do without its own collectives.
constexpr int64_t kPaddingShare = 32;

// Whether every rank sends all that it has to every other.
bool isGather(const Hop& hop) {
  for (size_t p = 0; p < hop.have.size(); ++p)
    if (hop.need[p] != hop.need[0] || intersect(hop.have[p], hop.need[0]) != hop.have[p]) return false;
  return true;
}

}  // namespace

int64_t slotFor(const std::vector<Box>& boxes, const Axis& axis) {
  int64_t largest = 0, total = 0;
  for (const Box& box : boxes) {
    largest = std::max(largest, volume(box));
    total += volume(box);
  }
  return largest * axis.size - total <= (axis.backend.bundles ? total / kPaddingShare : 0) ? largest : 0;
}

Tensor partsByRank(const Tensor& tensor, const Box& held, const std::vector<Box>& parts) {
  const auto dim = std::ranges::mismatch(held, parts[0]).in1 - held.begin();
  if (dim == std::ssize(held)) return {};
  std::vector<IndexSet> positions;
  for (const Box& part : parts) {
    for (int64_t d = 0; d < std::ssize(held); ++d)
      if (d != dim && part[d] != held[d]) return {};
    positions.push_back(held[dim].positionsOf(part[dim]));
  }
  return byRank(tensor, dim, positions);
}

Tensor pack(const Tensor& piece, const Box& held, const std::vector<Box>& messages, const Shape& room) {
  Tensor buffer = piece.new_empty({c10::sum_integers(room)});
  if (buffer.is_meta()) return buffer;
  int64_t done = 0;
  for (size_t q = 0; q < messages.size(); done += room[q++]) {
    if (room[q] == 0 || volume(messages[q]) == 0) continue;
    buffer.narrow(0, done, volume(messages[q]))
        .view(sizesOf(messages[q]))
        .copy_(take(piece, held, messages[q]));
  }
  return buffer;
}

at::DimVector sizesOf(const Box& box) {
  at::DimVector sizes;
  for (const IndexSet& set : box) sizes.push_back(set.size());
  return sizes;
}

void exchange(const Mesh& mesh, const Hop& hop, const Tensor& piece, const Tensor& into, bool add,
              std::string_view kind) {
  const Axis& axis = mesh.axes[hop.axis];
  const int me = axis.coordinate;
  const bool silent = hop.isSilent();
  const int64_t slot = !silent && isGather(hop) ? slotFor(hop.have, axis) : 0;
  std::vector<Box> outgoing(axis.size), incoming(axis.size);
  for (int q = 0; q < axis.size; ++q) {
    incoming[q] = intersect(hop.have[q], hop.need[me]);
    outgoing[q] = intersect(hop.have[me], hop.need[q]);
  }
  // Where the parts are regular, this rank's own goes along, and one copy or none packs or unpacks them all.
  const bool regular = !silent && !add && (slot > 0 || axis.backend.bundles);
  const Tensor places = regular ? partsByRank(into, hop.need[me], incoming) : Tensor();
  const Tensor sources =
      places.defined() && slot == 0 ? partsByRank(piece, hop.have[me], outgoing) : Tensor();
  Shape send(axis.size), receive(axis.size);
  for (int q = 0; q < axis.size; ++q) {
    const bool travels = q != me || sources.defined();
    send[q] = travels ? volume(outgoing[q]) : 0;
    receive[q] = slot > 0 ? slot : travels ? volume(incoming[q]) : 0;
  }

  Tensor arrived;
  if (slot > 0) {
    const Tensor mine =
        piece.numel() == slot ? flat(piece) : pack(piece, hop.have[me], {hop.have[me]}, {slot});
    const bool direct = places.defined() && places.is_contiguous();
    arrived = gatherFlat(mine, axis, kind, direct ? places.view(-1) : Tensor());
    if (direct && arrived.is_alias_of(into)) return;
  } else if (!silent) {
    arrived = exchangeFlat(sources.defined() ? flat(sources) : pack(piece, hop.have[me], outgoing, send),
                           axis, send, receive, kind);
  }
  // Without data there is nothing to unpack, and the planner comes here thousands of times.
  if (into.is_meta()) return;
  if (places.defined() && arrived.numel() == places.numel())
    return Deferral::then([places, arrived] { places.copy_(arrived.view(places.sizes())); });
  Deferral::then([=, have = hop.have[me], need = hop.need[me], incoming = std::move(incoming)] {
    int64_t done = 0;
    for (int q = 0; q < std::ssize(incoming); done += receive[q++]) {
      if (volume(incoming[q]) == 0) continue;
      const Tensor values = q == me ? take(piece, have, incoming[q])
                                    : arrived.narrow(0, done, volume(incoming[q])).view(sizesOf(incoming[q]));
      put(into, need, incoming[q], values, add);
    }
  });
}

}  // namespace shardwright
