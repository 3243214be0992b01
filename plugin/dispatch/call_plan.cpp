#include "plugin/dispatch/call_plan.h"
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>

#include <set>

#include "plugin/comm/recording.h"
#include "plugin/tensor/ghost.h"

namespace shardwright {
namespace {

constexpr int64_t kProbeSize = 2;

// Some operators reject zeros (a divisor) and others ones (an index into a dim of size 1).
constexpr std::array kFills{0, 1};

// Drivers and libraries load kernels and make handles at their first use, outside PyTorch's allocator. When
// memory is short for that, only their words say so.
bool isForWantOfMemory(std::string_view said) {
  constexpr std::array kWords{
      "out of memory", "can't allocate memory", "Cannot allocate memory", "MemoryError",
      "bad_alloc",     "_ALLOC_FAILED",         "_INTERNAL_ERROR",        "_NOT_INITIALIZED"};
  return std::ranges::any_of(kWords,
                             [&](const char* word) { return said.find(word) != std::string_view::npos; });
}

// Calls the operator with `standIn(slot number, fill)` for each tensor. Returns its results, or the errors.
template <class StandIn>
std::optional<Stack> attempt(const Rule& rule, const Call& original, const StandIn& standIn,
                             std::vector<std::pair<std::string, std::exception_ptr>>& errors) {
  for (const int fill : kFills) {
    Call call = original;
    // A trial must leave the generator alone.
    if (call.given("dropout_p")) call["dropout_p"] = 0.0;
    size_t k = 0;
    for (IValue& value : call.args)
      mapTensors(value, [&](const Tensor& tensor) {
        const bool number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
        return ++k, number ? tensor : standIn(k - 1, rule.operands()[k - 1].fill.value_or(fill));
      });
    try {
      return call.run();
    } catch (const c10::OutOfMemoryError&) {
      throw;  // The other ranks' trials may succeed, so this one must not go another way.
    } catch (const std::exception& error) {
      const auto* const torchs = dynamic_cast<const c10::Error*>(&error);
      const std::string words = torchs != nullptr ? torchs->msg() : error.what();
      TORCH_CHECK_WITH(OutOfMemoryError, !isForWantOfMemory(words), words);
      errors.emplace_back(words, std::current_exception());
    }
  }
  return std::nullopt;
}

// Raises what one device would, in global sizes, if the error does not depend on the data.
void rehearse(const Invocation& invocation, const Rule& rule) {
  if (invocation.traits.seeded && !invocation.call().given("dropout_p")) return;
  // The first stand-ins take no memory. As a kernel may reject them for that, the error must come again on
  // some that have the operands' strides.
  for (const bool faithful : {false, true}) {
    std::vector<std::pair<std::string, std::exception_ptr>> errors;
    const auto standIn = [&](size_t k, int fill) {
      const Tensor& tensor = invocation.slots[k].tensor;
      if (invocation.slots[k].written) return at::empty(tensor.sizes(), tensor.options());
      const auto span = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1);
      return faithful ? at::full({static_cast<int64_t>(span)}, fill, tensor.options())
                            .as_strided(tensor.sizes(), tensor.strides())
                      : at::full({}, fill, tensor.options()).expand(tensor.sizes());
    };
    if (attempt(rule, invocation.call(), standIn, errors) || errors[0].first != errors[1].first) return;
    if (faithful) std::rethrow_exception(errors[0].second);
  }
}

Shape sizesUnder(const Dims& dims, Shape shape, const Shape& factorSizes) {
  for (size_t d = 0; d < dims.size(); ++d)
    if (dims[d].factor >= 0 && !dims[d].loose) shape[d] = factorSizes[dims[d].factor] * dims[d].inner;
  return shape;
}

std::optional<CallPlan::Output> outputFor(const CallPlan& plan, const Result& result, const Tensor& probed,
                                          const Shape& probeSizes, const Shape& order) {
  if (!probed.defined()) return CallPlan::Output{};
  Shape shape = probed.sizes().vec(), globalSizes;
  for (const Factor& factor : plan.rule.allFactors()) globalSizes.push_back(factor.size);
  const Mesh& mesh = plan.choice.operands[0]->mesh();
  LayoutPtr layout;
  if (result.dims.size() <= shape.size() && sizesUnder(result.dims, shape, probeSizes) == shape) {
    layout = resultLayout(plan.rule, mesh, plan.choice.factors, result,
                          sizesUnder(result.dims, shape, globalSizes));
  } else if (probed.numel() == 0) {
    // A placeholder for a result that was not asked for.
    layout = Layout::whole(mesh, shape);
  } else {
    return std::nullopt;
  }
  const at::DimVector strides = denseStrides(
      layout->shape(), std::ssize(order) == probed.dim() ? at::IntArrayRef(order) : probed.strides());
  return CallPlan::Output{layout, strides, denseStrides(layout->localShape(), strides), probed.options()};
}

// PyTorch orders dims of equal strides, as windows have, by their sizes. A small stand-in would lose that.
Shape orderOf(const Tensor& tensor) {
  const at::IntArrayRef strides = tensor.strides();
  if (tensor.is_non_overlapping_and_dense() || std::ranges::count(strides, 0) > 0) return strides.vec();
  return at::infer_dense_strides(tensor.sizes(), strides);
}

// In an elementwise operator the next operand may also decide between such dims. Empty for any other call.
Shape elementwiseOrder(const Invocation& invocation, const Rule& rule) {
  const auto hasTies = [](const auto& slot) {
    std::set<int64_t> seen;
    for (int64_t d = 0; d < slot.tensor.dim(); ++d)
      if (slot.tensor.size(d) > 1 && slot.tensor.stride(d) > 0 && !seen.insert(slot.tensor.stride(d)).second)
        return true;
    return false;
  };
  if (invocation.slots.size() < 2 || !std::ranges::all_of(rule.operands(), &Operand::broadcasts) ||
      !invocation.traits.op.hasTag(at::Tag::pointwise) || std::ranges::none_of(invocation.slots, hasTies))
    return {};
  // It has that tag, but fills a contiguous copy.
  if (invocation.traits.op.operator_name().name == "aten::masked_fill") return {};
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).set_check_mem_overlap(false).add_owned_output(Tensor());
  for (const auto& slot : invocation.slots)
    config.add_owned_const_input(withoutData(slot.tensor.sizes(), slot.tensor.strides(), at::kByte));
  return config.declare_static_dtype(at::kByte).build().output().strides().vec();
}

std::optional<Stack> runTiny(const Invocation& invocation, const Rule& rule, const Shape& sizes) {
  Call call = invocation.call();
  rule.resize(call.args.data(), sizes);
  const auto standIn = [&](size_t k, int fill) {
    const Tensor& tensor = invocation.slots[k].tensor;
    const Shape shape = sizesUnder(rule.operands()[k].dims, tensor.sizes().vec(), sizes);
    Shape stored = shape;
    for (size_t d = 0; d < shape.size(); ++d)
      if (tensor.strides()[d] == 0) stored[d] = std::min<int64_t>(shape[d], 1);
    const Tensor data = emptyInOrder(stored, orderOf(tensor), tensor.options());
    fill == 0 ? data.zero_() : data.fill_(fill);
    const Tensor sized = stored == shape ? data : data.expand(shape);
    return rule.operands()[k].prepare != nullptr ? rule.operands()[k].prepare(sized) : sized;
  };
  std::vector<std::pair<std::string, std::exception_ptr>> errors;
  return attempt(rule, call, standIn, errors);
}

bool probe(const Invocation& invocation, CallPlan& plan) {
  const Rule& rule = plan.rule;
  Shape sizes;
  for (const Factor& factor : rule.allFactors()) {
    const bool keepsSize =
        invocation.known != nullptr || (rule.needsTrueSizes && factor.kind == Factor::Kind::Exchange);
    sizes.push_back(keepsSize ? factor.size : std::min(factor.size, kProbeSize));
  }
  std::optional<Stack> results =
      invocation.known != nullptr ? *invocation.known : runTiny(invocation, rule, sizes);
  if (!results) return false;

  bool fits = true;
  const Shape order = invocation.traits.writes ? Shape() : elementwiseOrder(invocation, rule);
  const auto learn = [&](const Tensor& probed) {
    const auto output = outputFor(plan, rule.result(plan.outputs.size()), probed, sizes, order);
    fits &= output.has_value() && (!probed.defined() || !probed.is_meta() || isVirtual(*invocation.mesh));
    plan.outputs.push_back(output.value_or(CallPlan::Output{}));
  };
  for (IValue& value : *results) {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) learn(Tensor());
    mapTensors(value, [&](const Tensor& probed) {
      return learn(probed), probed.numel() > 64 && !probed.is_meta() ? probed.new_empty({0}) : probed;
    });
  }
  plan.sample = std::move(*results);
  return fits;
}

OperandFacts factsOf(const Invocation::Slot& slot, const Operand& operand, const Mesh& mesh) {
  const Tensor& tensor = slot.tensor;
  OperandFacts facts{pieceOn(tensor, mesh).layout, tensor.element_size()};
  facts.floating = tensor.is_floating_point() || tensor.is_complex();
  facts.number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  facts.written = slot.written && !operand.untouched;
  facts.inBackward = inBackward();
  if (slot.value != nullptr) {
    if (const SumType narrow = slot.value->record().widenedFrom) facts.sumBytes = c10::elementSize(*narrow);
    facts.weight = slot.value->record().weight;
    facts.gathered = slot.value->record().gathered;
    facts.movable = facts.written && slot.value->isMovable();
  }
  return facts;
}

void chooseWay(CallPlan& plan, const Mesh& mesh) {
  const Rule& rule = plan.rule;
  const Placements& factors = plan.choice.factors;
  Shape sizes;
  for (const Factor& factor : rule.allFactors()) sizes.push_back(factor.size);
  bool hooked = false;
  for (const Placement& option : factors)
    hooked |= option.isSplit() && rule.allFactors()[option.dim].needsHook();
  if (hooked && rule.across) {
    plan.way = CallPlan::Way::Across;
    return;
  }
  plan.way = hooked ? CallPlan::Way::OnPieces : CallPlan::Way::Operator;
  plan.localSizes = Layout::make(mesh, sizes, factors)->localShape();
  if (rule.runsOnEmpty) return;
  const bool hasAddend = std::ranges::any_of(rule.operands(), &Operand::addend);
  for (size_t f = 0; f < sizes.size(); ++f) {
    const Factor& factor = rule.allFactors()[f];
    if (plan.localSizes[f] > 0 || sizes[f] == 0 || factor.kind == Factor::Kind::Exchange) continue;
    if (rule.padsEmpty || (hasAddend && factor.kind == Factor::Kind::Sum)) {
      plan.padsEmpty = true;
      plan.localSizes[f] = 1;
    } else {
      plan.way = CallPlan::Way::Zeros;
    }
  }
}

// In `whole + pending`, the ranks after the first add nothing. A number spares them a tensor of zeros.
void findAbsentTerm(const Invocation& invocation, CallPlan& plan) {
  const auto isTerm = [](const Operand& operand) {
    return operand.broadcasts && operand.linearity == Linearity::Term;
  };
  const auto& slots = invocation.slots;
  if (slots.size() != 2 || invocation.traits.writes || !std::ranges::all_of(plan.rule.operands(), isTerm) ||
      slots[0].tensor.dtype() != slots[1].tensor.dtype() ||
      slots[0].tensor.sizes() != slots[1].tensor.sizes())
    return;
  for (int k = 0; k < 2 && plan.absentTerm < 0; ++k) {
    const Layout &now = *plan.facts[k].layout, &wanted = *plan.choice.operands[k];
    bool absent = false, silent = true;
    for (int a = 0; a < now.mesh().rank(); ++a) {
      absent |= now[a].isWhole() && wanted[a].isPending() && now.mesh().axes[a].coordinate > 0;
      silent &= now[a].isWhole() || now[a] == wanted[a];
    }
    if (!absent || !silent) continue;
    plan.absentTerm = k;
    plan.zero = at::zeros({}, slots[k].tensor.scalar_type());
  }
}

// A sum may travel in half precision if that is what all its pieces were before a cast.
SumType widenedFrom(const Invocation& invocation, const CallPlan& plan) {
  if (std::ranges::none_of(plan.choice.factors, &Placement::isPending)) return {};
  constexpr auto kNoType = at::ScalarType::Undefined;
  at::ScalarType common = kNoType;
  for (size_t k = 0; k < invocation.slots.size(); ++k) {
    const auto& slot = invocation.slots[k];
    if (!plan.choice.operands[k]->hasPending()) continue;
    at::ScalarType own = slot.tensor.scalar_type();
    if (!at::isReducedFloatingType(own))
      own = slot.value != nullptr ? slot.value->record().widenedFrom.value_or(kNoType) : kNoType;
    if (own == kNoType || (common != kNoType && common != own)) return {};
    common = own;
  }
  const bool widened =
      common != kNoType && plan.outputs.size() == 1 && plan.outputs[0].options.dtype() == at::kFloat;
  return widened ? SumType(common) : SumType();
}

}  // namespace

std::shared_ptr<const CallPlan> makePlan(const Invocation& invocation) {
  const Unrecorded planning;
  const Call call = invocation.call();
  auto plan = std::make_shared<CallPlan>(CallPlan{CallPlan::Way::Fallback, Rule(call, invocation.hint)});
  const bool covers = plan->rule.build(invocation.traits.entry->steps);
  for (size_t k = 0; k < invocation.slots.size(); ++k)
    plan->facts.push_back(factsOf(invocation.slots[k], plan->rule.operands()[k], *invocation.mesh));
  if (covers) {
    plan->choice = choose(plan->rule, plan->facts);
    chooseWay(*plan, *invocation.mesh);
    if ((plan->way == CallPlan::Way::Across && plan->rule.needsTrueSizes) || probe(invocation, *plan)) {
      findAbsentTerm(invocation, *plan);
      plan->widenedFrom = widenedFrom(invocation, *plan);
      return plan;
    }
  }
  if (invocation.known == nullptr) rehearse(invocation, plan->rule);
  plan->way = CallPlan::Way::Fallback;
  return plan;
}

}  // namespace shardwright
