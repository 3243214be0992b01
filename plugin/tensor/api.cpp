#include "plugin/tensor/api.h"
#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "plugin/layout/error.h"
#include "plugin/layout/notation.h"
#include "plugin/tensor/differentiable.h"

namespace shardwright {
namespace {

void checkShardable(const Tensor& tensor, const Mesh& mesh) {
  if (tensor.layout() != at::kStrided || tensor.is_quantized() || tensor.is_nested())
    refuse("only dense tensors can be sharded. Convert this one with .to_dense() or .dequantize().");
  if (tensor.is_meta() && !isVirtual(mesh))
    refuse("a tensor on the meta device has no data to shard. Give it a device first, with to_empty().");
}

// A plain tensor over the same memory, with no autograd history and no version counter in common.
Tensor plainAlias(const Tensor& data) {
  const Tensor resolved = data.resolve_conj().resolve_neg();
  return at::empty({0}, resolved.options())
      .set_(resolved.storage(), resolved.storage_offset(), resolved.sizes(), resolved.strides());
}

Tensor ownCopy(const Tensor& result, const Tensor& source, at::IntArrayRef order) {
  // A gather that others may share is held by its cache too.
  const bool fresh = !result.is_alias_of(source) && result.use_count() == 1 &&
                     result.storage().use_count() == 1 && result.storage().nbytes() == result.nbytes();
  return fresh ? inOrder(result, order) : copyInOrder(result, order);
}

// Overlapping windows have two dims of one stride, which a clone orders by their sizes. A thin piece has such
// strides too, but for other sizes than its whole, so denseStrides cannot do that.
at::DimVector orderOfCopy(const Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  for (int64_t a = 0; a < tensor.dim(); ++a)
    for (int64_t b = 0; b < a; ++b)
      if (strides[a] != 0 && strides[a] == strides[b] && sizes[a] > 1 && sizes[b] > 1)
        return at::DimVector(at::IntArrayRef(at::infer_dense_strides(sizes, strides)));
  return at::DimVector(strides);
}

}  // namespace

Tensor moved(const Tensor& tensor, const LayoutPtr& layout) {
  const bool sharded = isSharded(tensor);
  const LayoutPtr from = sharded ? valueOf(tensor).layout() : nullptr;
  return differentiable(
      tensor,
      [&] {
        const Tensor piece = obtain(tensor, layout);
        const at::DimVector order = orderOfCopy(tensor);
        return wrap(ownCopy(piece, sharded ? pieceOf(tensor) : tensor, order), layout, order);
      },
      [from](const Tensor& gradient) { return from ? gradientOfMove(gradient, *from) : full(gradient); });
}

Tensor gradientOfMove(const Tensor& gradient, const Layout& from) {
  if (!isSharded(gradient) || !from.hasSplit()) return gradient;
  Placements wanted = valueOf(gradient).layout()->placements();
  for (int a = 0; a < std::ssize(wanted); ++a)
    if (from[a].isSplit()) wanted[a] = from[a];
  const LayoutPtr back = Layout::make(from.mesh(), from.shape(), std::move(wanted));
  return back == valueOf(gradient).layout() ? gradient : moved(gradient, back);
}

Tensor shard(const Tensor& tensor, const LayoutPtr& layout) {
  checkShardable(tensor, layout->mesh());
  if (isSharded(tensor) && &valueOf(tensor).lastLayout()->mesh() != &layout->mesh())
    refuse(describe(tensor), " is on mesh ", valueOf(tensor).lastLayout()->mesh().name, ", not on ",
           layout->mesh().name, ". Pass sw.full(x) to move it to another mesh.");
  Tensor result = moved(tensor, layout);
  valueOf(result).record().pinned = true;
  return result;
}

Tensor fromLocal(const Tensor& piece, const LayoutPtr& layout, LayoutPtr gradientLayout) {
  checkShardable(piece, layout->mesh());
  if (isSharded(piece)) refuse(describe(piece), " is sharded already. Pass sw.local(x), or use sw.reshard.");
  if (piece.sizes() != at::IntArrayRef(layout->localShape()))
    refuse("this rank's piece of ", shapeText(*layout), " must have shape ", shapeText(layout->localShape()),
           ", but has ", shapeText(piece.sizes().vec()),
           ". Cut it as sw.local_slices says, or leave out shape=.");
  if (!gradientLayout) gradientLayout = layout->settled();
  return differentiable(
      piece,
      [&] {
        // Always contiguous: the global strides must not depend on how one rank's piece happens to lie.
        Tensor result = wrap(plainAlias(piece), layout);
        valueOf(result).record().pinned = true;
        // The caller still has the piece, and may write to it.
        if (!piece.is_inference())
          valueOf(result).record().rawWrites = piece.unsafeGetTensorImpl()->version_counter();
        return result;
      },
      [gradientLayout](const Tensor& gradient) {
        const bool fits = isSharded(gradient) && valueOf(gradient).layout() == gradientLayout;
        return local(fits ? gradient : moved(gradient, gradientLayout));
      });
}

Tensor local(const Tensor& tensor, LayoutPtr gradientLayout) {
  if (!isSharded(tensor)) return tensor;
  if (!gradientLayout && tensor.requires_grad()) gradientLayout = valueOf(tensor).layout()->settled();
  return differentiable(
      tensor,
      [&] {
        const Tensor& piece = pieceOf(tensor);
        // An inference tensor would not count its writes.
        const c10::InferenceMode ordinary(false);
        const at::AutoDispatchBelowADInplaceOrView belowAutograd;
        Tensor alias = plainAlias(piece);
        c10::VariableVersion& writes = valueOf(tensor).record().rawWrites;
        if (!writes.enabled()) writes = c10::VariableVersion(0);
        alias.unsafeGetTensorImpl()->set_version_counter(writes);
        return alias;
      },
      [gradientLayout](const Tensor& gradient) { return fromLocal(full(gradient), gradientLayout); });
}

Tensor exposed(Tensor tensor) {
  if (isSharded(tensor)) valueOf(tensor).expose();
  return tensor;
}

Tensor full(const Tensor& tensor) {
  if (!isSharded(tensor)) return tensor;
  const LayoutPtr layout = valueOf(tensor).layout()->settled();
  return differentiable(
      tensor,
      [&] {
        const Tensor whole = gathered(tensor);
        return whole.is_alias_of(pieceOf(tensor)) ? copyInOrder(whole, tensor.strides()) : whole;
      },
      [layout](const Tensor& gradient) { return moved(gradient, layout); });
}

}  // namespace shardwright
