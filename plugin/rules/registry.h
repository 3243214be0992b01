// The table of rules. A name is "add" for all overloads and in-place forms of an ATen operator,
// "add.Tensor" for one overload, or "mylib::op" for another namespace.
#pragma once

#include "plugin/rules/rule.h"
#include "plugin/rules/view_rule.h"

namespace shardwright {

/// Handles a call on sharded tensors by itself, or returns nothing to leave it to the rule.
using Kernel = std::function<std::optional<Stack>(const Call&)>;

struct Entry {
  std::vector<std::function<void(Rule&)>> steps;
  std::function<void(ViewRule&)> view;
  Kernel kernel;
  bool kernelTakesWhole = false, hinted = false, remembered = false, keyedByScalars = false,
       viewsStorage = false, keyedByDirection = false;

  Entry& then(std::function<void(Rule&)> step);
  /// Marks the named factors of the notation as summed over.
  Entry& reduces(const std::string& names);
  Entry& addend(Arg arg);
  Entry& linear(Arg arg = 0);
  Entry& sizes(Arg arg, const std::string& names);
  /// A backward operator that is told only its result's sizes, and lays it out as the forward input was.
  Entry& usesHint();
  /// The forward operator of such a one: it leaves its first operand's layout in the autograd graph.
  Entry& remembersLayout();
  /// The rule reads floats, so calls that differ in them are cached apart.
  Entry& readsScalars();
  /// See Rule::sharesGathers.
  Entry& sharesGathers();
  /// The kernel also runs when all operands are whole.
  Entry& evenIfWhole();
  /// A view that is told its place in the storage, not in its source.
  Entry& ofStorage();
};

using Names = std::vector<std::string>;

Entry& rule(const Names& names, const std::string& notation);
Entry& rule(const Names& names, std::function<void(Rule&)> build);
Entry& view(const Names& names, std::function<void(ViewRule&)> build);
Entry& kernel(const Names& names, Kernel run);
/// The entry for each operator that passes `test` and has none by name. Its first test to pass wins.
Entry& family(std::function<bool(const c10::OperatorHandle&)> test);

/// A user's rule, which is checked against the operator's schema.
void registerRule(const std::string& name, const std::string& notation, const std::string& reduced);

/// Null if the operator has no entry. Entries live as long as the process.
const Entry* findEntry(const c10::OperatorHandle& op);
/// Changes with each registration, so that caches know when to start again.
uint64_t registryVersion();

/// Runs an operator's own explicit composite kernel, so that its steps meet their rules.
Stack runComposite(const Call& call);
/// Gives these operators that as their kernel.
Entry& composite(const Names& names);

/// Runs the block that follows when the library loads.
#define SHARDWRIGHT_RULES(name)                        \
  void name##Rules();                                  \
  const bool name##Registered = (name##Rules(), true); \
  void name##Rules()

}  // namespace shardwright
