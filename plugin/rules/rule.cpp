#include "plugin/rules/rule.h"

#include "plugin/comm/memory.h"

namespace shardwright {

int dimOf(const Dims& dims, int factor) {
  const auto found = std::ranges::find(dims, factor, &Dim::factor);
  return found == dims.end() ? -1 : static_cast<int>(found - dims.begin());
}

std::vector<const Axis*> Local::axes(const Dims& dims) const {
  std::vector<const Axis*> found;
  for (int a = 0; a < mesh.rank(); ++a)
    if (factors[a].isSplit() && dimOf(dims, factors[a].dim) >= 0) found.push_back(&mesh.axes[a]);
  return found;
}

IndexSet Local::indices(Dim dim, const Coordinates& at) const {
  return heldIndices(factors, dim.factor, rule.allFactors()[dim.factor].size, at);
}

Tensor Local::indices(Dim dim, at::Device device) const {
  return indexTensor(indices(dim, mesh.here()), device);
}

LayoutPtr resultLayout(const Rule& rule, const Mesh& mesh, const Placements& factors, const Result& result,
                       Shape shape) {
  Placements placements;
  for (const Placement& option : factors) {
    const int d = option.isSplit() ? dimOf(result.dims, option.dim) : -1;
    if (d >= 0) {
      placements.push_back(Placement::along(d, option.split.scaled(result.dims[d].inner), option.stored));
    } else {
      const bool pending = option.isPending() || (option.isSplit() && rule.allFactors()[option.dim].sums());
      placements.push_back(pending && !result.independent ? Placement::pending() : Placement{});
    }
  }
  return Layout::make(mesh, std::move(shape), std::move(placements));
}

LayoutPtr Local::layout(size_t k, Shape shape) const {
  return resultLayout(rule, mesh, factors, rule.result(k), std::move(shape));
}

Rule::Rule(const Call& call, LayoutPtr hint) : call_(&call), hint_(std::move(hint)) {
  for (int arg = 0; arg < std::ssize(call.args); ++arg)
    forEachTensor(call.args[arg], [&](const Tensor& tensor, int element) {
      operands_.push_back({arg, element, tensor.sizes().vec()});
    });
}

Dim Rule::factor(Factor::Kind kind) {
  factors_.push_back({kind});
  return {static_cast<int>(factors_.size()) - 1};
}

Dims Rule::factors(int64_t count, Factor::Kind kind) {
  Dims dims;
  for (int64_t k = 0; k < count; ++k) dims.push_back(factor(kind));
  return dims;
}

Dim Rule::named(const std::string& name) {
  const auto found = std::ranges::find(factors_, name, &Factor::name);
  if (found != factors_.end()) return {static_cast<int>(found - factors_.begin())};
  const Dim dim = factor();
  factors_.back().name = name;
  return dim;
}

template <class F>
Rule& Rule::each(Arg arg, int element, const F& f) {
  const int position = call_->find(arg);
  for (Operand& operand : operands_)
    if (operand.arg == position && (element < 0 || operand.element == element)) f(operand);
  return *this;
}

Rule& Rule::in(Arg arg, const Dims& dims, int element) {
  return each(arg, element, [&](Operand& operand) {
    if (require(dims.size() <= operand.shape.size())) operand.dims = dims;
  });
}

Rule& Rule::broadcast(Arg arg, const Dims& dims, int element) {
  return each(arg, element, [&](Operand& operand) {
    operand.broadcasts = true;
    if (require(operand.shape.size() <= dims.size()))
      operand.dims.assign(dims.end() - std::ssize(operand.shape), dims.end());
  });
}

Rule& Rule::out(Dims dims, bool independent) {
  results_.push_back({std::move(dims), independent});
  return *this;
}

Rule& Rule::sizes(Arg arg, Dims dims) {
  if (call_->given(arg) && require(dims.size() <= call_->ints(arg).size()))
    sizeArguments_.emplace_back(call_->find(arg), std::move(dims));
  return *this;
}

Rule& Rule::linear(Arg arg, Linearity linearity) {
  return each(arg, -1, [&](Operand& operand) { operand.linearity = linearity; });
}

Rule& Rule::addend(Arg arg) {
  return each(arg, -1, [](Operand& operand) { operand.addend = true; });
}

Rule& Rule::prepares(Arg arg, Tensor (*prepare)(const Tensor&)) {
  return each(arg, -1, [&](Operand& operand) { operand.prepare = prepare; });
}

Rule& Rule::fills(Arg arg, int value) {
  return each(arg, -1, [&](Operand& operand) { operand.fill = value; });
}

Rule& Rule::untouched(Arg arg) {
  return each(arg, -1, [](Operand& operand) { operand.untouched = true; });
}

bool Rule::require(bool condition) {
  covers_ &= condition;
  return condition;
}

bool Rule::bind(const Dims& dims, const Shape& shape, bool broadcasts, std::vector<bool>& known) {
  for (size_t d = 0; d < dims.size(); ++d) {
    const Dim& dim = dims[d];
    if (dim.factor < 0 || dim.loose || (broadcasts && shape[d] == 1)) continue;
    if (dim.inner <= 0 || shape[d] < 0 || shape[d] % dim.inner != 0) return false;
    int64_t& size = factors_[dim.factor].size;
    if (known[dim.factor] && size != shape[d] / dim.inner) return false;
    size = shape[d] / dim.inner;
    known[dim.factor] = true;
  }
  return true;
}

bool Rule::build(const Steps& steps) {
  try {
    for (const auto& step : steps) step(*this);
  } catch (const c10::Error&) {
    require(false);  // such as a dim out of range, which the operator reports in its own words
  }
  std::vector<bool> known(factors_.size());
  for (const Operand& operand : operands_)
    require(bind(operand.dims, operand.shape, operand.broadcasts, known));
  for (const auto& [arg, dims] : sizeArguments_) require(bind(dims, call_->ints(arg), false, known));
  for (Operand& operand : operands_) {
    for (size_t d = 0; d < operand.dims.size(); ++d) {
      Dim& dim = operand.dims[d];
      if (dim.factor < 0) continue;
      needsTrueSizes |= dim.loose;
      if (!dim.loose && operand.shape[d] != factors_[dim.factor].size * dim.inner) dim = {};
    }
  }
  call_ = nullptr;
  return covers_ && !results_.empty();
}

bool Rule::canSplit(int factor) const {
  const auto has = [&](const Result& result) {
    return result.independent || dimOf(result.dims, factor) >= 0;
  };
  const auto twice = [&](const auto& tensor) {
    return std::ranges::count(tensor.dims, factor, &Dim::factor) > 1;
  };
  if (std::ranges::any_of(operands_, twice) || std::ranges::any_of(results_, twice)) return false;
  return factors_[factor].kind != Factor::Kind::Free || std::ranges::all_of(results_, has);
}

void Rule::resize(IValue* args, const Shape& factorSizes) const {
  for (const auto& [arg, dims] : sizeArguments_) {
    IValue& value = args[arg];
    Shape sizes = value.isList() ? value.toIntVector() : Shape{value.toInt()};
    for (size_t d = 0; d < dims.size(); ++d)
      if (dims[d].factor >= 0 && !dims[d].loose) sizes[d] = factorSizes[dims[d].factor] * dims[d].inner;
    value = value.isList() ? IValue(sizes) : IValue(sizes[0]);
  }
}

}  // namespace shardwright
