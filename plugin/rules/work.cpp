#include "plugin/rules/work.h"

namespace shardwright {
namespace {

// The elements of an operand for each combination of its factors.
double unnamedPart(const Rule& rule, const Operand& operand) {
  auto elements = static_cast<double>(product(operand.shape));
  for (const Dim& dim : operand.dims)
    if (dim.factor >= 0)
      elements /= static_cast<double>(std::max<int64_t>(rule.allFactors()[dim.factor].size, 1));
  return elements;
}

double multiplyAddsOf(const Rule& rule, const Operand& a, const Operand& b) {
  const double ofA = unnamedPart(rule, a), ofB = unnamedPart(rule, b);
  double count = std::max(ofA, ofB);
  bool contracts = false, keeps = false, onlyA = false, onlyB = false;
  for (int f = 0; f < std::ssize(rule.allFactors()); ++f) {
    const bool inA = dimOf(a.dims, f) >= 0, inB = dimOf(b.dims, f) >= 0;
    if (inA || inB) count *= static_cast<double>(rule.allFactors()[f].size);
    const bool inResult = dimOf(rule.result(0).dims, f) >= 0;
    // A masked factor is looked up, as a loss's classes are.
    contracts |= inA && inB && !inResult && rule.allFactors()[f].kind != Factor::Kind::Masked;
    keeps |= inResult && inA != inB;
    onlyA |= inA && !inB;
    onlyB |= inB && !inA;
  }
  // In "m _, _ n -> m n" the inner dim has no name, since it must stay whole.
  contracts |= ofA > 1 && ofA == ofB && onlyA && onlyB;
  return contracts && keeps ? count : 0;
}

}  // namespace

std::optional<Rule> factorsOfCall(const Call& call) {
  const Entry* entry = findEntry(call.op);
  Rule rule(call);
  return entry != nullptr && rule.build(entry->factors()) ? std::optional(std::move(rule)) : std::nullopt;
}

Work workOf(const Call& call) {
  const std::optional<Rule> rule = factorsOfCall(call);
  if (!rule) return {};
  std::vector<const Operand*> multiplied;
  for (const Operand& operand : rule->operands()) {
    if (operand.element >= 0 || operand.addend) continue;
    const at::ScalarType dtype = call.tensor(operand.arg).scalar_type();
    if (dtype != at::kLong && dtype != at::kInt && dtype != at::kBool) multiplied.push_back(&operand);
  }
  if (multiplied.empty()) return {};
  double most = 0;
  for (size_t a = 0; a < multiplied.size(); ++a)
    for (size_t b = 0; b < a; ++b)
      most = std::max(most, multiplyAddsOf(*rule, *multiplied[a], *multiplied[b]));
  return {2 * rule->multiplyAdds.value_or(most), rule->attends,
          call.tensor(multiplied[0]->arg).element_size()};
}

}  // namespace shardwright
