// Products. A split inner dim leaves a pending sum, and the bias joins it inside one rank's local product.
#include "ops/common/support.h"

namespace shardwright {
namespace {

// Float8 products, scaled by the tensor or by rows and columns. CUDA's kernels take blocks of 16.
void scaledProduct(Rule& r) {
  const Call& call = r.call();
  if (!r.require(r.dims(0) == 2 && r.dims(1) == 2 && call.ints("contraction_dim").empty())) return;
  const Shape left = r.shape(0), right = r.shape(1);
  const auto blocks = [](Dim dim, int64_t size) { return dim.times(size % 16 == 0 ? 16 : 1); };
  // Partial sums would not survive a result in float8.
  const bool sums = call.given("out_dtype") && !c10::isFloat8Type(call["out_dtype"].toScalarType());
  const Dim m = r.factor(), k = sums ? blocks(r.factor(Kind::Sum), left[1]) : Dim{},
            n = blocks(r.factor(), right[1]);
  r.in(0, {m, k}).in(1, {k, n}).in("bias", {n}).addend("bias").out({m, n}).needsDensePieces = true;
  for (const Operand& operand : r.operands()) {
    const bool ofRows = operand.arg == call.find("scale_a"), ofColumns = operand.arg == call.find("scale_b");
    if ((!ofRows && !ofColumns) || product(operand.shape) == 1) continue;
    r.require(operand.shape == (ofRows ? Shape{left[0], 1} : Shape{1, right[1]}));
    r.in(operand.arg, ofRows ? Dims{m} : Dims{{}, n}, operand.element);
  }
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
  rule({"mm"}, "m k, k n -> m n").reduces("k").sharesGathers();
  rule({"_int_mm"}, "m k, k n -> m n").reduces("k");
  rule({"_scaled_mm", "_scaled_mm_v2"}, scaledProduct);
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
}

}  // namespace
}  // namespace shardwright
