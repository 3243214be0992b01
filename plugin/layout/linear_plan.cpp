#include "plugin/layout/linear_plan.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "plugin/layout/reading.h"
#include "plugin/layout/reshape.h"

namespace shardwright {
namespace {

bool survivesFlattening(const LayoutPtr& layout) {
  const Reshape there = planReshape(layout, asMatrix(layout->shape()));
  const Reshape back = planReshape(there.output, layout->shape());
  return there.input == layout && back.input == there.output && back.output == layout;
}

}  // namespace

Shape asMatrix(std::span<const int64_t> shape) {
  return {std::reduce(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies()), shape.back()};
}

LinearPlan planLinear(const LayoutPtr& input, const LayoutPtr& weight, const LayoutPtr& bias) {
  LinearPlan plan{input, weight, bias};
  const Mesh& mesh = input->mesh();
  const int last = input->dims() - 1;
  // Results of one element are made whole at once.
  if (last < 1 || weight->dims() != 2 || input->numel() == 0 || &weight->mesh() != &mesh ||
      std::ranges::min(weight->shape()) < 2 || weight->shape()[1] != input->shape()[last] ||
      (bias && (&bias->mesh() != &mesh || bias->shape() != Shape{weight->shape()[0]})) ||
      !survivesFlattening(input))
    return plan;
  plan.usedWeight = gatheredOn(*weight, kAllAxes, /*onlyStored=*/true);
  if (bias) plan.usedBias = gatheredOn(*bias, kAllAxes, /*onlyStored=*/true);

  Placements output(mesh.rank()), inputGradient = input->placements(), weightGradient(mesh.rank());
  for (int a = 0; a < mesh.rank(); ++a) {
    const Placement &x = (*input)[a], &w = (*plan.usedWeight)[a];
    Placement wantedBias;
    // What one rank holds alone draws the products to that rank.
    if (x.stored || (mesh.axes[a].size > 1 && (x.holder() >= 0 || w.holder() >= 0))) return plan;
    weightGradient[a] = w;
    if (x.isWhole() && w.dim == 0) {
      output[a] = Placement::along(last, w.split);
      inputGradient[a] = Placement::pending();
      wantedBias = w;
    } else if (x.dim == last && w.dim == 1 && x.split == w.split) {
      output[a] = Placement::pending();
      plan.addsBias &= mesh.axes[a].coordinate == 0;
    } else if (x.isSplit() && x.dim < last && w.isWhole()) {
      output[a] = x;
      weightGradient[a] = Placement::pending();
    } else if (!x.isWhole() || !w.isWhole()) {
      return plan;
    }
    if (bias && (*plan.usedBias)[a] != wantedBias) return plan;
  }
  Shape shape = input->shape();
  shape[last] = weight->shape()[0];
  LayoutPtr result = Layout::make(mesh, std::move(shape), std::move(output));
  plan.outputGradient = result->settled();
  plan.inputGradient = Layout::make(mesh, input->shape(), std::move(inputGradient));
  plan.weightGradient = Layout::make(mesh, weight->shape(), std::move(weightGradient));
  if (std::ranges::all_of(std::array{result, plan.inputGradient, plan.weightGradient}, survivesFlattening))
    plan.output = std::move(result);
  return plan;
}

}  // namespace shardwright
