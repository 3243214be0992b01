#include "plugin/comm/sums.h"
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <ATen/OpMathType.h>

#include "plugin/comm/group.h"
#include "plugin/comm/in_flight.h"

namespace shardwright {
namespace {

Tensor forTravel(const Tensor& tensor, SumType sumType) {
  return sumType && tensor.is_floating_point() ? tensor.to(*sumType) : tensor;
}

Tensor sumByExchange(const Tensor& piece, const Axis& axis, const Hop& hop, SumType sumType) {
  const at::ScalarType dtype = piece.scalar_type();
  const bool widens = !sumType && at::isReducedFloatingType(dtype);
  const Tensor sum = at::zeros(sizesOf(hop.need[axis.coordinate]),
                               piece.options().dtype(widens ? at::toOpMathType(dtype) : dtype));
  exchange(Mesh{"", {axis}}, hop, piece, sum, true, "reduce_scatter");
  return castOnArrival(sum, dtype);
}

}  // namespace

Tensor castOnArrival(const Tensor& arriving, at::ScalarType dtype) {
  if (arriving.scalar_type() == dtype) return arriving;
  Tensor result = at::empty_like(arriving, dtype);
  Deferral::then([result, arriving] { result.copy_(arriving); });
  return result;
}

Tensor sumWhole(const Tensor& tensor, const Axis& axis, SumType sumType, Memory memory, bool frugal) {
  const Tensor mine = flat(forTravel(tensor, sumType));
  const at::ScalarType dtype = mine.scalar_type();
  const bool backendSums =
      Group::canSum(dtype) && (axis.backend.reduces || sumType || !at::isReducedFloatingType(dtype));
  if (axis.size == 2 && !axis.backend.reduces && !(frugal && backendSums)) {
    // Swapping takes one round trip and no more bytes than a ring, and a + b equals b + a.
    std::vector<int64_t> counts(2, mine.numel());
    counts[axis.coordinate] = 0;
    Tensor sum = Group(axis).allToAll(mine, counts, counts, "all_reduce");
    Deferral::then([sum, mine] { sum.add_(mine); });
    return sum;
  }
  if (backendSums)
    return Group(axis).allReduce(memory == Memory::Spare || !mine.is_alias_of(tensor) ? mine : mine.clone());

  const Hop hop = scatteringHop({mine.numel()}, 0, Split::chunk(mine.numel(), axis.size), axis.size);
  Tensor sum = at::empty_like(mine);
  const Tensor part = sumByExchange(mine, axis, hop, sumType);
  Deferral::catchUp();
  exchange(Mesh{"", {axis}}, hop.reversed(), part, sum, false, "all_gather");
  return sum;
}

Tensor sumPart(const Tensor& tensor, const Axis& axis, const Hop& hop, SumType sumType) {
  const Tensor mine = forTravel(tensor, sumType);
  const Box &held = hop.have[axis.coordinate], &wanted = hop.need[axis.coordinate];
  const int64_t slot = slotFor(hop.need, axis);
  if (slot == 0 || !axis.backend.reduces || !Group::canSum(mine.scalar_type()))
    return castOnArrival(sumByExchange(mine, axis, hop, sumType), tensor.scalar_type());
  const Tensor parts = partsByRank(mine, held, hop.need);
  const Tensor sum = Group(axis).reduceScatter(
      parts.defined() ? flat(parts) : pack(mine, held, hop.need, Shape(axis.size, slot)));
  return castOnArrival(sum.narrow(0, 0, volume(wanted)).view(sizesOf(wanted)), tensor.scalar_type());
}

}  // namespace shardwright
