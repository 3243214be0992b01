// The table of rules. A name is "add" for all overloads and in-place forms of an ATen operator,
// "add.Tensor" for one overload, or "mylib::op" for another namespace.
#pragma once

#include "plugin/rules/rule.h"
#include "plugin/rules/view_rule.h"

namespace shardwright {

/// Handles a call on sharded tensors by itself, or returns nothing to leave it to the rule.
using Kernel = std::function<std::optional<Stack>(const Call&)>;

struct Entry {
  /// The rule that dispatch follows.
  Rule::Steps steps;
  /// For a kernel without such a rule: its factors, which the planner and the passes read.
  Rule::Steps declared;
  std::function<void(ViewRule&)> view;
  Kernel kernel;
  /// Runs first in a dry run, in place of what is done around this operator above autograd.
  Kernel aboveAutograd;
  bool kernelTakesWhole = false, hinted = false, remembered = false, keyedByScalars = false,
       viewsStorage = false, keyedByDirection = false;

  const Rule::Steps& factors() const { return steps.empty() ? declared : steps; }

  Entry& declares(std::function<void(Rule&)> build);
  Entry& declares(const std::string& notation);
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
/// Follow it with `declares`, or with `then` if the kernel leaves some calls to a rule.
Entry& kernel(const Names& names, Kernel run);
/// The entry for each operator that passes `test` and has none by name. Its first test to pass wins.
Entry& family(std::function<bool(const c10::OperatorHandle&)> test);

/// A user's rule, which is checked against the operator's schema.
void registerRule(const std::string& name, const std::string& notation, const std::string& reduced);

/// Null if the operator has no entry. Entries live as long as the process.
const Entry* findEntry(const c10::OperatorHandle& op);
/// The names in the table as it was built in, each as often as it was given.
Names builtInNames();
/// Changes with each registration, so that caches know when to start again.
uint64_t registryVersion();

/// Runs an operator's own explicit composite kernel, so that its steps meet their rules.
Stack runComposite(const Call& call);
/// Gives these operators that as their kernel. They have no factors beyond those of their steps.
Entry& composite(const Names& names);

/// Runs the block that follows when the library loads.
#define SHARDWRIGHT_RULES(name)                        \
  void name##Rules();                                  \
  const bool name##Registered = (name##Rules(), true); \
  void name##Rules()

}  // namespace shardwright
