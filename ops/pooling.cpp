// Max pooling. Along a split dim, ranks exchange halos, and indices count through the whole input.
#include <ATen/native/Pool.h>

#include "ops/common/halo.h"

namespace shardwright {
namespace {

struct Pool {
  explicit Pool(const Call& call)
      : input(call.tensor("self").sizes().vec()),
        dims(baseName(call.op).starts_with("max_pool2d") ? 2 : 3),
        first(std::ssize(input) - dims),
        kernel(perDim(call, "kernel_size", dims)),
        stride(perDim(call, "stride", dims, kernel)),
        padding(perDim(call, "padding", dims)),
        dilation(perDim(call, "dilation", dims)),
        output(input) {
    TORCH_CHECK(first == 1 || first == 2);
    for (int64_t k = 0; k < dims; ++k) {
      TORCH_CHECK(kernel[k] > 0 && stride[k] > 0 && dilation[k] > 0 && padding[k] <= kernel[k] / 2);
      output[first + k] = at::native::pooling_output_shape(input[first + k], kernel[k], padding[k], stride[k],
                                                           dilation[k], call.flag("ceil_mode"));
      TORCH_CHECK(input[first + k] > 0 && output[first + k] > 0);
    }
  }

  Halos halos(const LayoutPtr& layout) const {
    std::vector<Window> windows;
    for (int64_t k = 0; k < dims; ++k)
      if (layout->splits(first + k))
        windows.push_back(slidingWindow(first + k, output[first + k], dilation[k] * (kernel[k] - 1) + 1,
                                        stride[k], padding[k]));
    return {layout, std::move(windows)};
  }

  Call unpadded(const Call& call, const Halos& halos, const Tensor& grown) const {
    Shape rest = padding;
    for (const Window& w : halos.windows()) rest[w.dim - first] = 0;
    return call.with("self", grown).with("padding", rest);
  }

  // Indices count through the spatial dims. Converts those of the grown piece to the whole's, or back.
  Tensor converted(Tensor rest, const Halos& halos, bool toWhole) const {
    const Shape grown = halos.grownShape(), &from = toWhole ? grown : input, &to = toWhole ? input : grown;
    Shape starts(input.size());
    for (const Window& w : halos.windows()) starts[w.dim] = halos.reads(w).begin;
    const int64_t last = halos.windows().back().dim;
    Tensor result;
    for (int64_t d = first; d <= last; ++d) {
      // What is left at the last split dim counts the later dims too.
      const int64_t unit = d == last ? product(from, d + 1) : 1;
      Tensor place = d == last ? rest : rest.div(product(from, d + 1), "floor");
      if (d < last) rest = rest.sub(place, product(from, d + 1));
      place = place.add((toWhole ? starts[d] : -starts[d]) * unit);
      // A window of nothing but -inf names its first element, which must not be padding.
      if (toWhole && starts[d] < 0)
        place = at::where(place.lt(0), place.remainder(dilation[d - first] * unit), place);
      if (d < last) place.mul_(product(to, d + 1));
      result = result.defined() ? result.add_(place) : place;
    }
    return result;
  }

  Shape input;
  int64_t dims, first;
  Shape kernel, stride, padding, dilation, output;
};

at::Scalar lowest(at::ScalarType dtype) {
  if (c10::isFloatingType(dtype)) return -std::numeric_limits<double>::infinity();
  if (dtype == at::kByte) return 0;
  return std::numeric_limits<int64_t>::min() >> (64 - 8 * c10::elementSize(dtype));
}

Stack poolForward(const Local& local) {
  const Pool pool(local);
  const Tensor self = local.tensor("self");
  const Halos halos = pool.halos(layoutOf(self));
  const LayoutPtr layout = halos.output(local.layout(0, pool.output));
  const Tensor grown = halos.grow(obtain(self, halos.input()), lowest(self.scalar_type()));
  Stack results;
  if (grown.numel() > 0) {
    results = pool.unpadded(local, halos, grown).run();
    results[1] = pool.converted(results[1].toTensor(), halos, true);
  } else {
    results = {grown.new_empty(layout->localShape()), grown.new_empty(layout->localShape(), at::kLong)};
  }
  for (IValue& result : results) result = wrap(result.toTensor(), layout, imageOrder(self));
  return results;
}

Stack poolBackward(const Local& local) {
  const Pool pool(local);
  const Tensor self = local.tensor("self");
  const Halos halos = pool.halos(layoutOf(self));
  LayoutPtr layout = layoutOf(self);
  for (int64_t d = pool.first; d < self.dim(); ++d)
    if (!layout->splits(d)) layout = layout->resized(d, pool.output[d], {});
  layout = halos.output(layout);
  const Tensor gradient = obtain(local.tensor("grad_output"), layout),
               indices = obtain(local.tensor("indices"), layout);
  Tensor grown = emptyInOrder(halos.grownShape(), self.strides(), self.options());
  if (grown.numel() > 0) {
    const Tensor own = halos.windows().empty() ? indices : pool.converted(indices, halos, false);
    grown = pool.unpadded(local, halos, grown).with("grad_output", gradient).with("indices", own).result();
  }
  return {wrap(halos.shrink(grown), halos.input(), imageOrder(self))};
}

void maxPool(Rule& r) {
  const Pool pool(r.call());
  const bool backward = r.call().given("grad_output");
  Dims dims = r.factors(pool.first);
  for (const Dim& dim : r.factors(pool.dims, Kind::Exchange)) dims.push_back(dim.loosely());
  r.in("self", dims).in("grad_output", dims).in("indices", dims).out(dims);
  if (backward) r.require(r.shape("grad_output") == pool.output && r.shape("indices") == pool.output);
  r.across = backward ? poolBackward : poolForward;
}

SHARDWRIGHT_RULES(pooling) {
  rule({"max_pool2d_with_indices", "max_pool2d_with_indices_backward", "max_pool3d_with_indices",
        "max_pool3d_with_indices_backward"},
       maxPool);
}

}  // namespace
}  // namespace shardwright
