// Products. A split inner dim leaves a pending sum, and the bias joins it inside one rank's local product.
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>
#include "ops/support.h"
#include "plugin/tensor/gradient.h"

namespace shardwright {
namespace {

// The grouped kernel wants rows that start at multiples of 16 bytes, which an uneven piece need not have.
Tensor withAlignedRows(const Tensor& matrices) {
  const int64_t unit = 16 / matrices.element_size(), width = matrices.size(-1);
  if (matrices.stride(-1) == 1 && matrices.stride(-2) % unit == 0 && matrices.stride(-2) >= width)
    return matrices;
  Shape padded = matrices.sizes().vec();
  padded.back() = ceilDiv(width, unit) * unit;
  return matrices.new_empty(padded).narrow(-1, 0, width).copy_(matrices);
}

// Each run of local groups multiplies its own rows; all other rows are zero.
Tensor multiplyOwnGroups(const Call& call, const IndexSet& groups, at::ScalarType dtype) {
  const bool perGroup = call.tensor(1).dim() == 2;
  // The dim of tokens is cut anywhere, so it must be the outer one.
  const Tensor rows = perGroup ? withAlignedRows(call.tensor(0).t()).t() : withAlignedRows(call.tensor(0));
  const Tensor given = call.tensor(1), ends = call.tensor("offs");
  const Tensor weights =
      !perGroup && given.stride(1) == 1 ? withAlignedRows(given.mT()).mT() : withAlignedRows(given);
  Shape shape{rows.size(0), weights.size(-1)};
  if (perGroup) shape.insert(shape.begin(), groups.size());
  Tensor result = at::zeros(shape, rows.options().dtype(dtype));
  if (result.is_meta()) return result;
  const Tensor edges = at::constant_pad_nd(ends, {1, 0}).to(at::kCPU, at::kLong);
  int64_t done = 0;
  for (const Range& run : groups.ranges()) {
    const int64_t first = edges[run.begin].item<int64_t>(), count = edges[run.end].item<int64_t>() - first;
    if (count > 0 && result.numel() > 0) {
      const Tensor offsets = ends.narrow(0, run.begin, run.size()).sub(first);
      const Tensor product =
          call.with(0, rows.narrow(perGroup ? 1 : 0, first, count))
              .with(1, weights.narrow(0, perGroup ? first : done, perGroup ? count : run.size()))
              .with("offs", offsets)
              .result();
      result.narrow(0, perGroup ? done : first, product.size(0)).copy_(product);
    }
    done += run.size();
  }
  return result;
}

// Two forms: rows [T,K] by weights [G,K,N], where the weights never move; and their gradient, [K,T] by [T,N].
std::optional<Stack> groupedProduct(const Call& call) {
  const Tensor a = call.tensor(0), b = call.tensor(1), ends = call.tensor("offs");
  const bool perGroup = b.dim() == 2;
  if (a.dim() != 2 || b.dim() < 2 || b.dim() > 3 || !ends.defined() || ends.dim() != 1 ||
      call.given("bias") || a.size(1) != b.size(-2) || a.dtype() != b.dtype() ||
      (!perGroup && b.size(0) != ends.size(0)))
    return std::nullopt;
  const Mesh& mesh = meshOf(call);
  rememberLayout(b);
  const LayoutPtr ofA = pieceOn(a, mesh).layout, ofB = pieceOn(b, mesh).layout, hint = gradientHint(1);
  Placements toA(mesh.rank()), toB = toA, groups = toA, out = toA;
  for (int axis = 0; axis < mesh.rank(); ++axis) {
    const Placement &left = (*ofA)[axis], &right = (*ofB)[axis];
    const Placement hinted = hint && &hint->mesh() == &mesh ? (*hint)[axis] : Placement{};
    if (perGroup && hinted.dim == 0 && hinted.split.size() == ends.size(0)) {
      groups[axis] = out[axis] = hinted;
    } else if (right.dim == b.dim() - 1 && !right.stored) {
      toB[axis] = right;
      out[axis] = Placement::along(perGroup ? 2 : 1, right.split);
    } else if (!perGroup && right.isSplit() && !right.stored) {
      toB[axis] = right;
      (right.dim == 0 ? groups : toA)[axis] = right;
      out[axis] = Placement::pending();
    } else if (perGroup && left.dim == 0) {
      toA[axis] = left;
      out[axis] = Placement::along(1, left.split);
    }
  }
  const Call local = call.with(0, obtain(a, Layout::make(mesh, ofA->shape(), toA)))
                         .with(1, obtain(b, Layout::make(mesh, ofB->shape(), toB)))
                         .with("offs", gathered(ends));
  const at::ScalarType dtype = call.given("out_dtype") ? call["out_dtype"].toScalarType() : a.scalar_type();
  const Tensor piece =
      multiplyOwnGroups(local, Layout::make(mesh, {ends.size(0)}, groups)->indices(0), dtype);
  Shape shape{a.size(0), b.size(-1)};
  if (perGroup) shape.insert(shape.begin(), ends.size(0));
  return Stack{wrap(piece, Layout::make(mesh, shape, out))};
}

// Bilinear layers and their gradients: each operand lacks some dims, and some dims are summed over.
void trilinear(Rule& r) {
  const int64_t count = r.dims(0) + std::ssize(r.call().ints("expand1"));
  const Dims dims = r.factors(count);
  const auto without = [&](Arg listed) {
    return pick(
        dims, otherDims(r.call().ints(listed).empty() ? Shape() : dimsNamed(r.call(), listed, count), count));
  };
  r.in(0, without("expand1")).in(1, without("expand2")).in(2, without("expand3")).out(without("sumdim"));
  for (const int64_t d : r.call().ints("sumdim")) r.setKind(dims[c10::maybe_wrap_dim(d, count)], Kind::Sum);
}

SHARDWRIGHT_RULES(matmul) {
  rule({"mm", "_int_mm"}, "m k, k n -> m n").reduces("k");
  rule({"bmm"}, "b m k, b k n -> b m n").reduces("k");
  rule({"mv"}, "m k, k -> m").reduces("k");
  rule({"dot", "vdot"}, "k, k -> ").reduces("k");
  rule({"addmm"}, "~m n, m k, k n -> m n").reduces("k").addend(0);
  rule({"baddbmm"}, "~b m n, b m k, b k n -> b m n").reduces("k").addend(0);
  rule({"addbmm"}, "~m n, b m k, b k n -> m n").reduces("b k").addend(0);
  rule({"addmv"}, "~m, m k, k -> m").reduces("k").addend(0);
  rule({"addr"}, "~m n, m, n -> m n");
  rule({"_addmm_activation"}, "~m n, m _, _ n -> m n");
  rule({"_weight_int8pack_mm"}, "m _, n _, n -> m n");
  rule({"_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"}, "b, b, b -> b");
  rule({"_thnn_fused_lstm_cell_backward_impl"}, "b, b, b, b, b -> b, b, _").reduces("b");
  rule({"_thnn_fused_gru_cell_backward"}, "b, b -> b, b, b, _, _").reduces("b");
  rule({"_trilinear"}, trilinear);
  kernel({"_grouped_mm"}, groupedProduct).evenIfWhole();
}

}  // namespace
}  // namespace shardwright
