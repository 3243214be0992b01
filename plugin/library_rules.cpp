// The operators that describe the rule table, for the manual and the tests.
#include <torch/library.h>

#include "plugin/layout/error.h"
#include "plugin/rules/registry.h"

namespace shardwright {
namespace {

const Entry* entryNamed(const std::string& name, const std::string& overload) {
  const auto op = c10::Dispatcher::singleton().findSchema({name, overload});
  if (!op)
    refuse("there is no operator ", name, ".", overload, ". Name it as \"namespace::name\" and an overload.");
  return findEntry(*op);
}

bool lacksFactors(const std::string& name, const std::string& overload) {
  const Entry* entry = entryNamed(name, overload);
  return entry != nullptr && !entry->view && entry->factors().empty();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def("rule_names() -> str[]", builtInNames);
  m.def("lacks_factors(str name, str overload) -> bool", lacksFactors);
}

}  // namespace shardwright
