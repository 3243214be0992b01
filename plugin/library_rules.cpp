// The operators that extend the rule table, and describe it for the manual and the tests.
#include "plugin/layout/error.h"
#include "plugin/operators.h"
#include "plugin/rules/registry.h"

namespace shardwright {
namespace {

c10::OperatorHandle operatorNamed(const std::string& name, const std::string& overload) {
  const auto op = c10::Dispatcher::singleton().findSchema({name, overload});
  if (!op)
    refuse("there is no operator ", name, ".", overload, ". Name it as \"namespace::name\" and an overload.");
  return *op;
}

// How an operator runs on split tensors: "rule", "view", "kernel", "composite" or "fallback".
std::string coverage(const std::string& name, const std::string& overload) {
  const c10::OperatorHandle op = operatorNamed(name, overload);
  const bool own = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) && !own) return "composite";
  const Entry* entry = findEntry(op);
  return entry == nullptr ? "fallback" : entry->view ? "view" : entry->steps.empty() ? "kernel" : "rule";
}

bool lacksFactors(const std::string& name, const std::string& overload) {
  const Entry* entry = findEntry(operatorNamed(name, overload));
  return entry != nullptr && !entry->view && entry->factors().empty();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def(conservative("register_rule(str op, str notation, str reduces='') -> ()"), registerRule);
  m.def(conservative("coverage(str op, str overload='') -> str"), coverage);
  m.def("rule_names() -> str[]", builtInNames);
  m.def("lacks_factors(str name, str overload) -> bool", lacksFactors);
}

}  // namespace shardwright
