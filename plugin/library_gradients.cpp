// The gradients of the collective operators, for code that places its own.
#include "plugin/layout/error.h"
#include "plugin/operators.h"
#include "plugin/tensor/differentiable.h"
#include "plugin/tensor/tensor.h"

namespace shardwright {
namespace {

using Name = const std::string&;

Tensor withGradient(const Tensor& tensor, c10::function_ref<Tensor()> forward,
                    std::function<Tensor(const Tensor&)> backward) {
  if (isSharded(tensor) && !valueOf(tensor).layout()->isWhole())
    refuse("a collective got the sharded tensor ", describe(tensor),
           ". Pass it sw.local(x), or use sw.reshard.");
  return differentiable(tensor, forward, std::move(backward));
}

// As in Megatron: every rank goes on with the same sum, so each already has the sum's whole gradient.
Tensor trackedAllReduce(const Tensor& tensor, Name mesh, Name axis, SumType sumType) {
  static const auto op = typedOperator("shardwright::all_reduce", trackedAllReduce);
  return withGradient(tensor, [&] { return op.call(tensor, mesh, axis, sumType); }, std::identity());
}

Tensor sumGradient(const Tensor& tensor, Name mesh, Name axis) {
  axisOf(mesh, axis);
  return withGradient(
      tensor, [&] { return tensor.clone(); },
      [=](const Tensor& gradient) { return trackedAllReduce(gradient, mesh, axis, {}); });
}

Tensor trackedAllGather(const Tensor& tensor, Name mesh, Name axis, int64_t dim, at::IntArrayRef runs,
                        int64_t size);

Tensor trackedReduceScatter(const Tensor& tensor, Name mesh, Name axis, int64_t dim, at::IntArrayRef runs,
                            SumType sumType) {
  static const auto op = typedOperator("shardwright::reduce_scatter", trackedReduceScatter);
  return withGradient(
      tensor, [&] { return op.call(tensor, mesh, axis, dim, runs, sumType); },
      [=, runs = runs.vec(), size = tensor.size(dim)](const Tensor& gradient) {
        return trackedAllGather(gradient, mesh, axis, dim, runs, size);
      });
}

Tensor trackedAllGather(const Tensor& tensor, Name mesh, Name axis, int64_t dim, at::IntArrayRef runs,
                        int64_t size) {
  static const auto op = typedOperator("shardwright::all_gather", trackedAllGather);
  return withGradient(
      tensor, [&] { return op.call(tensor, mesh, axis, dim, runs, size); },
      [=, runs = runs.vec()](const Tensor& gradient) {
        return trackedReduceScatter(gradient, mesh, axis, dim, runs, {});
      });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.impl("all_reduce", c10::DispatchKey::Autograd, trackedAllReduce);
  m.impl("reduce_scatter", c10::DispatchKey::Autograd, trackedReduceScatter);
  m.impl("all_gather", c10::DispatchKey::Autograd, trackedAllGather);
  m.def(conservative("sum_gradient(Tensor tensor, str mesh, str axis) -> Tensor"), sumGradient);
}

}  // namespace shardwright
