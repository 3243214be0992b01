#include "plugin/layout/linear_plan.h"

#include <algorithm>

#include "plugin/layout/reading.h"
#include "plugin/layout/reshape.h"

namespace shardwright {
namespace {

// The matrix is null if either way between the two would move something.
LinearPlan::Result withMatrix(const LayoutPtr& layout) {
  if (layout->dims() == 2) return {layout, layout};
  const Shape& shape = layout->shape();
  const Reshape there = planReshape(layout, {product(shape, 0, shape.size() - 1), shape.back()});
  const Reshape back = planReshape(there.output, shape);
  const bool stays = there.input == layout && back.input == there.output && back.output == layout;
  return {layout, stays ? there.output : nullptr};
}

}  // namespace

LinearPlan planLinear(const LayoutPtr& input, const LayoutPtr& weight, const LayoutPtr& bias) {
  LinearPlan plan{input, weight, bias};
  const Mesh& mesh = input->mesh();
  const int last = input->dims() - 1;
  // Results of one element are made whole at once.
  if (last < 1 || weight->dims() != 2 || input->numel() == 0 || &weight->mesh() != &mesh ||
      std::ranges::min(weight->shape()) < 2 || weight->shape()[1] != input->shape()[last] ||
      (bias && (&bias->mesh() != &mesh || bias->shape() != Shape{weight->shape()[0]})) ||
      !withMatrix(input).matrix)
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
  LinearPlan::Result result = withMatrix(Layout::make(mesh, std::move(shape), std::move(output)));
  plan.outputGradient = result.layout->settled();
  plan.inputGradient = withMatrix(Layout::make(mesh, input->shape(), std::move(inputGradient)));
  plan.weightGradient = withMatrix(Layout::make(mesh, weight->shape(), std::move(weightGradient)));
  if (result.matrix && plan.inputGradient.matrix) plan.output = std::move(result);
  return plan;
}

}  // namespace shardwright
