// What eager dispatch would do with one call, worked out from the rule table without running it.
#pragma once

#include "planner/model_search/prices.h"
#include "plugin/rules/choose.h"

namespace shardwright::model_search {

struct Outcome {
  /// The layouts that the operands are moved to; null for one that is not read.
  std::vector<LayoutPtr> operands;
  std::vector<LayoutPtr> results;
  /// Without the moves of the operands.
  Price price;
  bool isView = false;
  /// A view that has to read from a copy in another layout.
  bool copies = false;
  /// The first operand's gradient will be brought to its layout.
  bool remembers = false;
};

/// `facts` has one entry per tensor argument. `hint` is as in Entry::usesHint.
Outcome foresee(const Signature& signature, std::vector<OperandFacts> facts, const LayoutPtr& hint,
                const Mesh& mesh, const Machine& machine);

/// Nothing if no rule covers the call.
std::optional<Rule> ruleFor(const Call& call, const LayoutPtr& hint);

bool isProduct(const Signature& signature);
bool isAttention(const Signature& signature);

}  // namespace shardwright::model_search
