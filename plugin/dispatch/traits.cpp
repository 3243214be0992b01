#include "plugin/dispatch/traits.h"

#include <c10/util/flat_hash_map.h>

#include <deque>
#include <mutex>

namespace shardwright {
namespace {

bool isWrite(const c10::AliasInfo* alias) { return alias != nullptr && alias->isWrite(); }

std::optional<c10::OperatorHandle> findFunctional(const c10::FunctionSchema& schema,
                                                  const std::string& name) {
  std::vector<c10::Argument> inputs;
  std::ranges::copy_if(schema.arguments(), std::back_inserter(inputs),
                       [](const c10::Argument& a) { return !a.is_out(); });
  const auto same = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.type() == *b.type();
  };
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& other : dispatcher.getAllOpNames()) {
    if (other.name != name) continue;
    auto op = dispatcher.findSchema(other);
    if (op && !op->schema().is_mutable() && std::ranges::equal(op->schema().arguments(), inputs, same))
      return op;
  }
  return std::nullopt;
}

Traits study(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const bool aten = name.starts_with("aten::");
  Traits traits{op};
  traits.entry = findEntry(op);
  if (!aten) traits.definition = schema;
  for (const c10::Argument& argument : schema.arguments()) {
    // The schemas of the normalisation operators do not tell that they update their running statistics.
    const bool statistics =
        aten && argument.name().starts_with("running_") && name.find("backward") == std::string::npos;
    traits.written.push_back(isWrite(argument.alias_info()) || statistics);
    traits.writes |= traits.written.back();
    traits.hasOut |= argument.is_out();
  }
  for (const c10::Argument& result : schema.returns()) {
    int source = -1;
    for (int k = 0; k < std::ssize(schema.arguments()) && isWrite(result.alias_info()); ++k) {
      const c10::AliasInfo* alias = schema.arguments()[k].alias_info();
      if (isWrite(alias) && alias->beforeSets() == result.alias_info()->beforeSets()) source = k;
    }
    traits.returned.push_back(source);
    traits.isView |= result.alias_info() != nullptr && !isWrite(result.alias_info());
  }
  traits.keepsGradients = name == "aten::add" || name == "aten::clone" || name == "aten::new_empty_strided";
  traits.readsSaved = name.find("backward") != std::string::npos && !op.hasTag(at::Tag::pointwise);
  traits.scales = name == "aten::mul" || name == "aten::mul_" || name == "aten::div" || name == "aten::div_";
  constexpr std::array kFollowed{"aten::sort", "aten::_to_copy",     "aten::histc",    "aten::cumsum",
                                 "aten::div",  "aten::floor_divide", "aten::remainder"};
  traits.followedOnHost = !traits.writes && std::ranges::count(kFollowed, name) > 0;
  traits.takesLists =
      !traits.hasOut && (name.starts_with("aten::_foreach_") || name.starts_with("aten::_amp_foreach_") ||
                         (name.starts_with("aten::_fused_") && schema.returns().empty()));
  traits.countsOwnVersions = aten && traits.writes && schema.returns().empty() &&
                             !op.hasKernelForDispatchKey(c10::DispatchKey::ADInplaceOrView);
  traits.seeded = op.hasTag(at::Tag::nondeterministic_seeded);
  traits.reshapesInPlace = op.hasTag(at::Tag::inplace_view);
  if (traits.hasOut) traits.functional = findFunctional(schema, name);
  if (traits.reshapesInPlace) traits.functional = findFunctional(schema, name.substr(0, name.size() - 1));
  return traits;
}

const Traits& studyAndKeep(const c10::OperatorHandle& op) {
  static std::mutex mutex;
  static auto* const all = new std::deque<std::pair<Traits, std::string>>;
  Traits studied = study(op);
  const std::lock_guard lock(mutex);
  auto& [traits, name] = all->emplace_back(std::move(studied), c10::toString(op.operator_name()));
  traits.id = std::ssize(*all);
  traits.name = name.c_str();
  traits.digest = std::hash<std::string>()(name);
  return traits;
}

}  // namespace

const Traits& traitsOf(const c10::OperatorHandle& op) {
  thread_local ska::flat_hash_map<c10::OperatorHandle, const Traits*> known;
  thread_local uint64_t version = 0;
  if (version != registryVersion()) {
    known.clear();
    version = registryVersion();
  }
  const Traits*& traits = known[op];
  if (traits == nullptr || (traits->definition && *traits->definition != op.schema()))
    traits = &studyAndKeep(op);
  return *traits;
}

}  // namespace shardwright
