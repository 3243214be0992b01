#include "plugin/rules/registry.h"

#include <deque>
#include <mutex>

#include "plugin/layout/error.h"

namespace shardwright {
namespace {

struct Registry {
  std::recursive_mutex mutex;
  std::deque<Entry> entries;
  std::unordered_map<std::string, const Entry*> byName;
  Names builtIn;
  std::vector<std::pair<std::function<bool(const c10::OperatorHandle&)>, const Entry*>> families;
};

std::atomic<uint64_t> registrations{0};

Registry& registry() {
  static auto* const table = new Registry;
  return *table;
}

std::string qualified(const std::string& name) {
  return name.find("::") == std::string::npos ? "aten::" + name : name;
}

Entry& addEntry(const Names& names) {
  Registry& table = registry();
  const std::lock_guard lock(table.mutex);
  Entry& entry = table.entries.emplace_back();
  for (const std::string& name : names) table.byName[table.builtIn.emplace_back(qualified(name))] = &entry;
  ++registrations;
  return entry;
}

}  // namespace

Entry& Entry::then(std::function<void(Rule&)> step) {
  steps.push_back(std::move(step));
  return *this;
}

Entry& Entry::declares(std::function<void(Rule&)> build) {
  declared.push_back(std::move(build));
  return *this;
}

Entry& Entry::declares(const std::string& notation) {
  return declares([=](Rule& r) { r.einsum(notation); });
}

Entry& Entry::reduces(const std::string& names) {
  return then([=](Rule& r) {
    for (const Dim& dim : r.parse(names)) r.setKind(dim, Factor::Kind::Sum);
  });
}

Entry& Entry::addend(Arg arg) {
  return then([=](Rule& r) { r.addend(arg); });
}

Entry& Entry::linear(Arg arg) {
  return then([=](Rule& r) { r.linear(arg); });
}

Entry& Entry::sizes(Arg arg, const std::string& names) {
  return then([=](Rule& r) { r.sizes(arg, r.parse(names)); });
}

Entry& Entry::usesHint() { return hinted = true, *this; }
Entry& Entry::remembersLayout() { return remembered = true, *this; }
Entry& Entry::readsScalars() { return keyedByScalars = true, *this; }
Entry& Entry::sharesGathers() {
  keyedByDirection = true;
  return then([](Rule& r) { r.sharesGathers = true; });
}

Entry& Entry::evenIfWhole() { return kernelTakesWhole = true, *this; }
Entry& Entry::ofStorage() { return viewsStorage = true, *this; }

Entry& rule(const Names& names, const std::string& notation) {
  return rule(names, [=](Rule& r) { r.einsum(notation); });
}

Entry& rule(const Names& names, std::function<void(Rule&)> build) {
  return addEntry(names).then(std::move(build));
}

Entry& view(const Names& names, std::function<void(ViewRule&)> build) {
  Entry& entry = addEntry(names);
  entry.view = std::move(build);
  return entry;
}

Entry& kernel(const Names& names, Kernel run) {
  Entry& entry = addEntry(names);
  entry.kernel = std::move(run);
  return entry;
}

Entry& composite(const Names& names) {
  return kernel(names, runComposite).declares([](Rule& r) { r.out({}); });
}

Entry& family(std::function<bool(const c10::OperatorHandle&)> test) {
  const std::lock_guard lock(registry().mutex);
  Entry& entry = addEntry({});
  registry().families.emplace_back(std::move(test), &entry);
  return entry;
}

void registerRule(const std::string& name, const std::string& notation, const std::string& reduced) {
  const std::string full = qualified(name);
  const size_t dot = full.find('.');
  const auto op = c10::Dispatcher::singleton().findSchema(
      {full.substr(0, dot), dot == std::string::npos ? "" : full.substr(dot + 1)});
  if (!op) refuse("there is no operator '", name, "'. Define it first, and name it as \"namespace::name\".");
  std::string names = reduced;
  std::ranges::replace(names, ',', ' ');
  checkNotation(notation, names, op->schema());
  const std::lock_guard lock(registry().mutex);
  rule({full}, notation).reduces(names);
  registry().builtIn.pop_back();
}

const Entry* findEntry(const c10::OperatorHandle& op) {
  Registry& table = registry();
  const std::lock_guard lock(table.mutex);
  const auto& [name, overload] = op.operator_name();
  std::vector<std::string> bases{name};
  if (name.starts_with("aten::") && name.ends_with('_') && !name.ends_with("__"))
    bases.push_back(name.substr(0, name.size() - 1));
  for (const std::string& base : bases)
    for (const std::string& key : {text(base, ".", overload), base})
      if (const auto found = table.byName.find(key); found != table.byName.end()) return found->second;
  for (const auto& [test, entry] : table.families)
    if (test(op)) return entry;
  return nullptr;
}

Names builtInNames() {
  const std::lock_guard lock(registry().mutex);
  return registry().builtIn;
}

uint64_t registryVersion() { return registrations.load(std::memory_order_relaxed); }

Stack runComposite(const Call& call) {
  const auto key = call.op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd)
                       ? c10::DispatchKey::CompositeExplicitAutograd
                       : c10::DispatchKey::CompositeExplicitAutogradNonFunctional;
  Stack stack = call.args;
  call.op.callBoxedForDispatchKey(key, stack);
  return stack;
}

}  // namespace shardwright
