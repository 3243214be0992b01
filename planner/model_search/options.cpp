#include "planner/model_search/options.h"

#include <numeric>
#include <set>

namespace shardwright::model_search {
namespace {

constexpr size_t kMostGroups = 6;

Shape ratiosBetween(const std::set<int64_t>& edges) {
  Shape ratios(edges.size());
  std::adjacent_difference(edges.begin(), edges.end(), ratios.begin());
  std::erase(ratios, 0);
  const int64_t unit = std::reduce(ratios.begin(), ratios.end(), int64_t{0},
                                   [](int64_t a, int64_t b) { return std::gcd(a, b); });
  for (int64_t& ratio : ratios) ratio /= unit;
  return ratios;
}

// How a result with `size` features is taken apart: the parts of a fused projection are views of it that
// each cover one range of the features.
Shape fusedGroups(const Trace& step, const Event& use, int resultDim, int64_t size) {
  const TensorFacts& result = step.tensors[use.results[0]];
  const int64_t stride = std::max<int64_t>(result.strides[resultDim], 1);
  std::set<int> roots{result.root};
  std::set<int64_t> edges{0, size};
  for (const Event* event = &use + 1; event != step.events.data() + step.events.size(); ++event) {
    if (event->segment != use.segment || event->backward) break;
    if (event->kind != Event::Kind::Operator || event->operands.empty() || event->operands[0] < 0 ||
        event->results.empty() || !roots.contains(step.tensors[event->operands[0]].root))
      continue;
    const int64_t count = product(result.shape);
    for (const int number : event->results) {
      if (number < 0) continue;
      const TensorFacts& part = step.tensors[number];
      if (step.signatures[event->subject].name == "add" && product(part.shape) == count)
        roots.insert(part.root);
      if (!roots.contains(part.root)) continue;
      int64_t features = 1, reach = 1;
      for (size_t d = 0; d < part.shape.size(); ++d) {
        if (part.strides[d] < stride || part.strides[d] >= stride * size) continue;
        features *= part.shape[d];
        reach += (part.shape[d] - 1) * (part.strides[d] / stride);
      }
      if (features == reach && part.offset % stride == 0 && part.offset / stride < size)
        edges.insert(part.offset / stride);
    }
  }
  return edges.size() > 2 && edges.size() <= kMostGroups + 1 ? ratiosBetween(edges) : Shape();
}

int dimOfParameter(const TensorFacts& parameter, const TensorFacts& view, size_t dim) {
  for (size_t d = 0; d < parameter.shape.size(); ++d)
    if (parameter.shape[d] == view.shape[dim] && parameter.strides[d] == view.strides[dim] &&
        view.shape[dim] > 1)
      return static_cast<int>(d);
  return -1;
}

}  // namespace

void listOptions(const Trace& step, const Event& use, Family& family) {
  const Signature& signature = step.signatures[use.subject];
  const std::optional<Rule> rule = factorsOfCall(signature.call);
  const auto own = std::ranges::find_if(use.operands, [&](int number) {
    return number >= 0 && step.tensors[number].parameter == family.parameter;
  });
  if (!rule || own == use.operands.end() || use.results.empty() || use.results[0] < 0) return;
  const TensorFacts& parameter = step.tensors[step.parameters[family.parameter].tensor];
  const Dims& dims = rule->operands()[own - use.operands.begin()].dims;
  const bool multiplies = signature.work.flops > 0 && parameter.shape.size() > 1;

  for (size_t d = 0; d < dims.size(); ++d) {
    const int dim = dimOfParameter(parameter, step.tensors[*own], d);
    if (dim < 0 || dims[d].factor < 0 || dims[d].loose || !rule->canSplit(dims[d].factor)) continue;
    bool meetsActivation = false;
    for (size_t k = 0; k < use.operands.size(); ++k) {
      const int other = use.operands[k], otherDim = dimOf(rule->operands()[k].dims, dims[d].factor);
      if (other < 0 || other == *own || otherDim < 0 ||
          step.tensors[other].shape[otherDim] != parameter.shape[dim])
        continue;
      const int rival = step.tensors[other].parameter;
      if (rival >= 0 && product(step.tensors[other].shape) <= product(parameter.shape)) continue;
      family.links.push_back({dim, other, otherDim});
      meetsActivation |= rival < 0;
      if (multiplies && rival < 0) family.reads = step.tensors[other].root;
    }
    const int resultDim = dimOf(rule->result(0).dims, dims[d].factor);
    const bool column = multiplies && !meetsActivation && resultDim >= 0;
    if (resultDim >= 0 && !meetsActivation) {
      if (Shape groups = fusedGroups(step, use, resultDim, parameter.shape[dim]); !groups.empty())
        family.options.push_back({dim, std::move(groups), column});
    }
    family.options.push_back({dim, {1}, column});
  }
}

}  // namespace shardwright::model_search
