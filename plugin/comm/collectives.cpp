#include "plugin/comm/collectives.h"
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <ATen/OpMathType.h>

#include "plugin/comm/group.h"
#include "plugin/comm/observer.h"

namespace shardwright {
namespace {

// Whether every rank sends all that it has to every other, in messages of one size.
bool isEvenGather(const Hop& hop) {
  for (size_t p = 0; p < hop.have.size(); ++p)
    if (hop.need[p] != hop.need[0] || volume(hop.have[p]) != volume(hop.have[0]) ||
        intersect(hop.have[p], hop.need[0]) != hop.have[p])
      return false;
  return true;
}

Tensor pack(const Tensor& piece, const Box& held, const std::vector<Box>& messages, int64_t total) {
  Tensor buffer = piece.new_empty({total});
  int64_t done = 0;
  for (const Box& message : messages) {
    if (message.empty() || volume(message) == 0) continue;
    buffer.narrow(0, done, volume(message)).view(sizesOf(message)).copy_(take(piece, held, message));
    done += volume(message);
  }
  return buffer;
}

bool backendSums(at::ScalarType dtype, SumType sumType) {
  return Group::canSum(dtype) && (sumType || !at::isReducedFloatingType(dtype));
}

Tensor forTravel(const Tensor& tensor, SumType sumType) {
  return sumType && tensor.is_floating_point() ? tensor.to(*sumType) : tensor;
}

Tensor castOnArrival(const Tensor& arriving, at::ScalarType dtype) {
  if (arriving.scalar_type() == dtype) return arriving;
  Tensor result = at::empty_like(arriving, dtype);
  Deferral::then([result, arriving] { result.copy_(arriving); });
  return result;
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
  if (axis.size == 2 && !group.hasFastReductions()) {
    // Swapping takes one round trip and no more bytes than a ring, and a + b equals b + a.
    std::vector<int64_t> counts(2, mine.numel());
    counts[axis.coordinate] = 0;
    Tensor sum = group.allToAll(mine, counts, counts, "all_reduce");
    Deferral::then([sum, mine] { sum.add_(mine); });
    return sum;
  }
  if (backendSums(mine.scalar_type(), sumType)) return group.allReduce(ownsBuffer ? mine : mine.clone());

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

at::DimVector sizesOf(const Box& box) {
  at::DimVector sizes;
  for (const IndexSet& set : box) sizes.push_back(set.size());
  return sizes;
}

void exchange(const Mesh& mesh, const Hop& hop, const Tensor& piece, const Tensor& into, bool add,
              std::string_view kind) {
  const Axis& axis = mesh.axes[hop.axis];
  const int me = axis.coordinate;
  const bool silent = hop.isSilent(), gathers = !silent && axis.size > 2 && isEvenGather(hop);
  std::vector<Box> outgoing(axis.size), incoming(axis.size);
  std::vector<int64_t> send(axis.size), receive(axis.size);
  int64_t total = 0;
  for (int q = 0; q < axis.size; ++q) {
    incoming[q] = intersect(hop.have[q], hop.need[me]);
    if (q != me || gathers) receive[q] = volume(incoming[q]);
    if (q == me) continue;
    outgoing[q] = intersect(hop.have[me], hop.need[q]);
    send[q] = volume(outgoing[q]);
    total += send[q];
  }

  Tensor arrived;
  if (gathers) {
    arrived = Group(axis).allGather(flat(piece), kind);
  } else if (!silent) {
    arrived = Group(axis).allToAll(pack(piece, hop.have[me], outgoing, total), send, receive, kind);
  }
  Deferral::then([=, have = hop.have[me], need = hop.need[me], incoming = std::move(incoming)] {
    int64_t done = 0;
    for (int q = 0; q < std::ssize(incoming); ++q) {
      if (volume(incoming[q]) == 0) continue;
      const Tensor values = q == me ? take(piece, have, incoming[q])
                                    : arrived.narrow(0, done, receive[q]).view(sizesOf(incoming[q]));
      put(into, need, incoming[q], values, add);
      done += receive[q];
    }
  });
}

Tensor stackAcross(const Tensor& tensor, const Axis& axis) {
  at::DimVector sizes{axis.size};
  sizes.append(tensor.sizes().begin(), tensor.sizes().end());
  if (axis.size == 1 || tensor.numel() == 0) return tensor.expand(sizes);
  return Group(axis).allGather(flat(tensor), "all_gather").view(sizes);
}

Tensor sumAcross(const Tensor& tensor, const Axis& axis, SumType sumType) {
  if (axis.size == 1 || tensor.numel() == 0) return tensor;
  if (Observer* observer = Observer::active()) return observer->sum(tensor, axis, sumType);
  const Tensor mine = flat(forTravel(tensor, sumType));
  const Tensor sum = sumFlat(mine, !mine.is_alias_of(tensor), axis, sumType);
  return castOnArrival(sum.view(tensor.sizes()), tensor.scalar_type());
}

Tensor sumAndScatter(const Mesh& mesh, const Hop& hop, const Tensor& piece, SumType sumType) {
  const Axis& axis = mesh.axes[hop.axis];
  const Group group(axis);
  const Tensor mine = forTravel(piece, sumType);
  const Box& wanted = hop.need[axis.coordinate];
  const bool even =
      std::ranges::all_of(hop.need, [&](const Box& box) { return volume(box) == volume(wanted); });
  if (!even || mine.numel() == 0 || !group.hasFastReductions() || !backendSums(mine.scalar_type(), sumType))
    return castOnArrival(sumOwnPart(mesh, hop, mine, sumType, "reduce_scatter"), piece.scalar_type());
  const Tensor packed = pack(mine, hop.have[axis.coordinate], hop.need, mine.numel());
  return castOnArrival(group.reduceScatter(packed).view(sizesOf(wanted)), piece.scalar_type());
}

Tensor fromFirstRank(const Tensor& tensor, const Mesh& mesh) {
  Tensor values = flat(tensor);
  if (values.is_alias_of(tensor)) values = values.clone();
  for (const Axis& axis : mesh.axes)
    if (axis.size > 1 && values.numel() > 0) values = Group(axis).broadcast(values);
  return inOrder(values.view(tensor.sizes()), tensor.strides());
}

}  // namespace shardwright
