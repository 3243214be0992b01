// What the rule table says about one call, for sw.step to follow a batch's rows through a model.
#include <ATen/ScalarOps.h>

#include "plugin/operators.h"
#include "plugin/rules/registry.h"

namespace shardwright {
namespace {

// Python sends tuples for lists, and numbers for the tensors that wrap them.
IValue asSchemaWants(const IValue& value, const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  const c10::TypePtr wanted = optional ? optional->getElementType() : type;
  if (const auto list = wanted->cast<c10::ListType>(); list && value.isTuple()) {
    const bool sizes = list->getElementType()->kind() == c10::TypeKind::SymIntType;
    c10::impl::GenericList elements(sizes ? c10::TypePtr(c10::IntType::get()) : list->getElementType());
    for (const IValue& element : value.toTupleRef().elements())
      elements.push_back(asSchemaWants(element, list->getElementType()));
    return elements;
  }
  if (wanted->kind() == c10::TypeKind::FloatType && value.isInt()) return static_cast<double>(value.toInt());
  if (wanted->kind() != c10::TypeKind::TensorType || !value.isScalar()) return value;
  return at::native::wrapped_scalar_tensor(value.toScalar());
}

Shape factorNumbers(const Dims& dims) {
  Shape numbers;
  for (const Dim& dim : dims) numbers.push_back(dim.inner == 1 ? dim.factor : -1);
  return numbers;
}

// Per tensor among the arguments, and per result: each dim's factor, or -1. Then each factor's Factor::Kind,
// and the arguments that are added to a sum. There are no results unless a rule covers the call.
using CallFactors = std::tuple<std::vector<Shape>, std::vector<Shape>, Shape, Shape>;

CallFactors factorsOfCall(const std::string& name, const std::string& overload, const IValue& arguments) {
  Call call{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()), {}};
  const Entry* entry = findEntry(call.op);
  if (entry == nullptr) return {};
  const auto& given = arguments.toTupleRef().elements();
  for (const c10::Argument& argument : call.op.schema().arguments())
    call.args.push_back(asSchemaWants(given.at(call.args.size()), argument.type()));
  Rule rule(call);
  if (!rule.build(entry->factors())) return {};

  CallFactors answer;
  auto& [operands, results, kinds, addends] = answer;
  for (const Operand& operand : rule.operands()) {
    if (given[operand.arg].isScalar()) continue;
    operands.push_back(factorNumbers(operand.dims));
    if (operand.addend) addends.push_back(operand.arg);
  }
  for (const Result& result : rule.results()) results.push_back(factorNumbers(result.dims));
  for (const Factor& factor : rule.allFactors()) kinds.push_back(static_cast<int64_t>(factor.kind));
  return answer;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def("factors_of(str op, str overload, Any arguments) -> (int[][], int[][], int[], int[])", factorsOfCall);
}

}  // namespace shardwright
