// The text form of a rule: "~m n, m k, k n -> m n".
#include <cctype>
#include <sstream>

#include "plugin/layout/error.h"
#include "plugin/rules/rule.h"

namespace shardwright {
namespace {

constexpr size_t kMaxNotation = 4096;
constexpr std::string_view kBatch = "...";

struct Term {
  std::vector<std::string> names;
  bool broadcasts = false;

  bool hasBatch() const { return std::ranges::count(names, kBatch) > 0; }
};

std::vector<Term> termsOf(const std::string& side) {
  std::vector<Term> terms;
  std::istringstream all(side + ",");
  for (std::string written; std::getline(all, written, ',');) {
    Term& term = terms.emplace_back();
    term.broadcasts = std::erase(written, '~') > 0;
    std::istringstream words(written);
    for (std::string name; words >> name;) term.names.push_back(name);
  }
  return terms;
}

std::vector<int> tensorArguments(const c10::FunctionSchema& schema) {
  std::vector<int> positions;
  for (int k = 0; k < std::ssize(schema.arguments()); ++k) {
    const c10::Argument& argument = schema.arguments()[k];
    const c10::TypePtr& type = argument.type();
    if (!argument.is_out() &&
        (type->isSubtypeOf(*c10::OptionalType::ofTensor()) || type->isSubtypeOf(*c10::ListType::ofTensors())))
      positions.push_back(k);
  }
  return positions;
}

Dims dimsOf(Rule& rule, const Term& term, const Dims& batch, int64_t batchDims) {
  Dims dims;
  for (const std::string& name : term.names) {
    if (name == kBatch) {
      dims.insert(dims.end(), batch.end() - batchDims, batch.end());
    } else {
      dims.push_back(name == "_" ? Dim{} : rule.named(name));
    }
  }
  return dims;
}

}  // namespace

Dims Rule::parse(const std::string& names) { return dimsOf(*this, termsOf(names).front(), {}, 0); }

Rule& Rule::einsum(const std::string& notation) {
  const size_t arrow = notation.find("->");
  const std::vector<Term> inputs = termsOf(notation.substr(0, arrow));
  const std::vector<int> positions = tensorArguments(call_->op.schema());
  const auto termOf = [&](const Operand& operand) -> const Term* {
    const auto k = std::ranges::find(positions, operand.arg) - positions.begin();
    return k < std::ssize(inputs) && k < std::ssize(positions) ? &inputs[k] : nullptr;
  };
  const auto batchDims = [](const Operand& operand, const Term& term) {
    return term.hasBatch() ? std::ssize(operand.shape) - std::ssize(term.names) + 1 : 0;
  };

  int64_t longest = 0;
  for (const Operand& operand : operands_) {
    const Term* term = termOf(operand);
    if (term == nullptr) continue;
    if (!require(batchDims(operand, *term) >= 0)) return *this;
    longest = std::max(longest, batchDims(operand, *term));
  }
  const Dims batch = factors(longest);
  for (const Operand& operand : operands_) {
    const Term* term = termOf(operand);
    if (term == nullptr) continue;
    const Dims dims = dimsOf(*this, *term, batch, batchDims(operand, *term));
    (term->broadcasts || term->hasBatch()) ? broadcast(operand.arg, dims, operand.element)
                                           : in(operand.arg, dims, operand.element);
  }
  for (const Term& term : termsOf(notation.substr(arrow + 2))) out(dimsOf(*this, term, batch, longest));
  return *this;
}

void checkNotation(const std::string& notation, const std::string& reduced,
                   const c10::FunctionSchema& schema) {
  if (notation.size() > kMaxNotation)
    refuse("a rule has at most ", kMaxNotation, " characters. Use ... for batch dims.");
  const auto fail = [&](const auto&... why) {
    refuse("rule '", notation, "' for ", schema.name(), ": ", why...);
  };
  const size_t arrow = notation.find("->");
  if (arrow == std::string::npos) fail("it has no '->'. Write it like \"m k, k n -> m n\".");
  const std::vector<Term> inputs = termsOf(notation.substr(0, arrow)),
                          outputs = termsOf(notation.substr(arrow + 2));
  if (const size_t wanted = tensorArguments(schema).size(); inputs.size() != wanted)
    fail("it has ", inputs.size(), " operands, but the operator takes ", wanted,
         " tensors. Give one term for each.");
  if (outputs.size() > 1 && outputs.size() != schema.returns().size())
    fail("it has ", outputs.size(), " results, but the operator returns ", schema.returns().size(),
         ". Give one term for each.");

  const auto inInputs = [&](const std::string& name) {
    return std::ranges::any_of(inputs,
                               [&](const Term& term) { return std::ranges::count(term.names, name) > 0; });
  };
  for (const auto* side : {&inputs, &outputs}) {
    for (const Term& term : *side) {
      for (const std::string& name : term.names) {
        if (name == "_") continue;
        if (name != kBatch &&
            !std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }))
          fail("'", name,
               "' is no factor. Use letters and digits, _ for a whole dim, or ... for batch dims.");
        if (std::ranges::count(term.names, name) > 1)
          fail("'", name, "' stands twice in one term. Use _ for those dims.");
        if (!inInputs(name)) fail("no operand has the result's '", name, "'. Use _ for a new dim.");
      }
    }
  }
  for (const Term& term : termsOf(reduced))
    for (const std::string& name : term.names)
      if (name == "_" || name == kBatch || !inInputs(name))
        fail("it reduces '", name, "', which is none of its named factors. Name one.");
}

}  // namespace shardwright
