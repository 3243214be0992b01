#include "plugin/comm/collectives.h"
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <ATen/OpMathType.h>

#include "plugin/comm/group.h"
#include "plugin/comm/observer.h"

namespace shardwright {
namespace {

// A backend that bundles would rather send this share more than do without its own collectives.
constexpr int64_t kPaddingShare = 32;

// The length of a message that can hold any of these boxes, if they are near enough in size; else 0.
int64_t slotFor(const std::vector<Box>& boxes, const Axis& axis) {
  int64_t largest = 0, total = 0;
  for (const Box& box : boxes) {
    largest = std::max(largest, volume(box));
    total += volume(box);
  }
  return largest * axis.size - total <= (axis.backend.bundles ? total / kPaddingShare : 0) ? largest : 0;
}

// Whether every rank sends all that it has to every other.
bool isGather(const Hop& hop) {
  for (size_t p = 0; p < hop.have.size(); ++p)
    if (hop.need[p] != hop.need[0] || intersect(hop.have[p], hop.need[0]) != hop.have[p]) return false;
  return true;
}

// The view of byRank, for parts of `held` that differ from it in one dim.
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

// Message q starts `room[q - 1]` elements after the one before. One without room is left out.
Tensor pack(const Tensor& piece, const Box& held, const std::vector<Box>& messages, const Shape& room) {
  Tensor buffer = piece.new_empty({c10::sum_integers(room)});
  int64_t done = 0;
  for (size_t q = 0; q < messages.size(); done += room[q++]) {
    if (room[q] == 0 || volume(messages[q]) == 0) continue;
    buffer.narrow(0, done, volume(messages[q]))
        .view(sizesOf(messages[q]))
        .copy_(take(piece, held, messages[q]));
  }
  return buffer;
}

bool backendSums(const Axis& axis, at::ScalarType dtype, SumType sumType) {
  return Group::canSum(dtype) && (axis.backend.reduces || sumType || !at::isReducedFloatingType(dtype));
}

Tensor forTravel(const Tensor& tensor, SumType sumType) {
  return sumType && tensor.is_floating_point() ? tensor.to(*sumType) : tensor;
}

Tensor sumOwnPart(const Mesh& mesh, const Hop& hop, const Tensor& piece, SumType sumType,
                  std::string_view kind) {
  const at::ScalarType dtype = piece.scalar_type();
  const bool widens = !sumType && at::isReducedFloatingType(dtype);
  const Tensor sum = at::zeros(sizesOf(hop.need[mesh.axes[hop.axis].coordinate]),
                               piece.options().dtype(widens ? at::toOpMathType(dtype) : dtype));
  exchange(mesh, hop, piece, sum, true, kind);
  return castOnArrival(sum, dtype);
}

Tensor sumFlat(const Tensor& mine, bool ownsBuffer, const Axis& axis, SumType sumType) {
  const Group group(axis);
  if (axis.size == 2 && !axis.backend.reduces) {
    // Swapping takes one round trip and no more bytes than a ring, and a + b equals b + a.
    std::vector<int64_t> counts(2, mine.numel());
    counts[axis.coordinate] = 0;
    Tensor sum = group.allToAll(mine, counts, counts, "all_reduce");
    Deferral::then([sum, mine] { sum.add_(mine); });
    return sum;
  }
  if (backendSums(axis, mine.scalar_type(), sumType))
    return group.allReduce(ownsBuffer ? mine : mine.clone());

  const Mesh line{"", {axis}};
  const Split parts = Split::chunk(mine.numel(), axis.size);
  Hop hop;
  for (int q = 0; q < axis.size; ++q) {
    hop.have.push_back({IndexSet(Range{0, mine.numel()})});
    hop.need.push_back({parts.owned(q)});
  }
  Tensor sum = at::empty_like(mine);
  const Tensor part = sumOwnPart(line, hop, mine, sumType, "reduce_scatter");
  Deferral::catchUp();
  exchange(line, hop.reversed(), part, sum, false, "all_gather");
  return sum;
}

}  // namespace

Tensor castOnArrival(const Tensor& arriving, at::ScalarType dtype) {
  if (arriving.scalar_type() == dtype) return arriving;
  Tensor result = at::empty_like(arriving, dtype);
  Deferral::then([result, arriving] { result.copy_(arriving); });
  return result;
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
  // Between two ranks, a backend that posts messages swaps as fast as it gathers.
  const int64_t slot =
      !silent && (axis.size > 2 || axis.backend.bundles) && isGather(hop) ? slotFor(hop.have, axis) : 0;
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
    const bool direct = places.defined() && places.is_contiguous() && Observer::active() == nullptr;
    arrived = Group(axis).allGather(mine, kind, direct ? places.view(-1) : Tensor());
    if (direct && arrived.is_alias_of(into)) return;
  } else if (!silent) {
    arrived = Group(axis).allToAll(
        sources.defined() ? flat(sources) : pack(piece, hop.have[me], outgoing, send), send, receive, kind);
  }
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

Tensor stackAcross(const Tensor& tensor, const Axis& axis) {
  at::DimVector sizes{axis.size};
  sizes.append(tensor.sizes().begin(), tensor.sizes().end());
  if (axis.size == 1 || tensor.numel() == 0) return tensor.expand(sizes);
  return Group(axis).allGather(flat(tensor), "all_gather").view(sizes);
}

bool sumsInOneCall(const Axis& axis, at::ScalarType dtype, SumType sumType) {
  return at::isFloatingType(dtype) && backendSums(axis, sumType.value_or(dtype), sumType);
}

Tensor sumAcross(const Tensor& tensor, const Axis& axis, SumType sumType, Memory memory) {
  if (axis.size == 1 || tensor.numel() == 0) return tensor;
  if (Observer* observer = Observer::active()) return observer->sum(tensor, axis, sumType);
  const Tensor mine = flat(forTravel(tensor, sumType));
  const Tensor sum = sumFlat(mine, memory == Memory::Spare || !mine.is_alias_of(tensor), axis, sumType);
  return castOnArrival(sum.view(tensor.sizes()), tensor.scalar_type());
}

Tensor sumAndScatter(const Mesh& mesh, const Hop& hop, const Tensor& piece, SumType sumType) {
  const Axis& axis = mesh.axes[hop.axis];
  const Tensor mine = forTravel(piece, sumType);
  const Box &held = hop.have[axis.coordinate], &wanted = hop.need[axis.coordinate];
  const int64_t slot = slotFor(hop.need, axis);
  if (slot == 0 || !axis.backend.reduces || !Group::canSum(mine.scalar_type()))
    return castOnArrival(sumOwnPart(mesh, hop, mine, sumType, "reduce_scatter"), piece.scalar_type());
  const Tensor parts = partsByRank(mine, held, hop.need);
  const Tensor sum = Group(axis).reduceScatter(
      parts.defined() ? flat(parts) : pack(mine, held, hop.need, Shape(axis.size, slot)));
  return castOnArrival(sum.narrow(0, 0, volume(wanted)).view(sizesOf(wanted)), piece.scalar_type());
}

Tensor fromFirstRank(const Tensor& tensor, const Mesh& mesh) {
  Tensor values = flat(tensor);
  if (values.is_alias_of(tensor)) values = values.clone();
  for (const Axis& axis : mesh.axes)
    if (axis.size > 1 && values.numel() > 0) values = Group(axis).broadcast(values);
  return inOrder(values.view(tensor.sizes()), tensor.strides());
}

}  // namespace shardwright
