#include "passes/runtime/sized_graph.h"

#include <cmath>
#include <iomanip>

#include "plugin/layout/error.h"

namespace shardwright::passes {
namespace {

constexpr size_t kKeptSizes = 64;
constexpr std::string_view kCondition = "if ";

double combined(const std::string& sign, double a, double b) {
  if (sign == "+") return a + b;
  if (sign == "*") return a * b;
  if (sign == "/") return a / b;
  if (sign == "//") return std::floor(a / b);
  if (sign == "^") return std::pow(a, b);
  if (sign == "max") return std::max(a, b);
  if (sign == "min") return std::min(a, b);
  if (sign == "<") return a < b ? 1 : 0;
  if (sign == "=") return a == b ? 1 : 0;
  refuse("the saved module has a formula with '", sign, "'. Save it again with this version of shardwright.");
}

// In postfix order: numbers, sizes such as @0:1 for dim 1 of the first argument, and signs.
double evaluate(std::string_view formula, const Tensors& arguments) {
  std::vector<double> stack;
  std::istringstream words{std::string(formula)};
  for (std::string word; words >> word;) {
    if (word[0] == '@') {
      const Tensor& argument = arguments.at(std::stoul(word.substr(1)));
      stack.push_back(static_cast<double>(argument.size(std::stol(word.substr(word.find(':') + 1)))));
    } else if (std::isdigit(static_cast<unsigned char>(word.back())) != 0) {
      stack.push_back(std::stod(word));
    } else {
      const double last = stack.at(stack.size() - 1);
      stack.pop_back();
      stack.at(stack.size() - 1) = combined(word, stack.at(stack.size() - 1), last);
    }
  }
  return stack.at(0);
}

// {formula} becomes a whole number, and {.formula} a floating one. Quoted text stays as it is.
std::string filledIn(std::string_view source, const Tensors& arguments) {
  std::ostringstream out;
  out << std::scientific << std::setprecision(std::numeric_limits<double>::max_digits10);
  std::map<std::string_view, double> known;
  bool isQuoted = false;
  for (size_t at = 0; at < source.size(); ++at) {
    if (isQuoted || source[at] != '{') {
      isQuoted ^= source[at] == '"';
      out << source[at];
      if (source[at] == '\\' && at + 1 < source.size()) out << source[++at];
      continue;
    }
    const size_t end = std::min(source.find('}', at), source.size());
    const bool isReal = source.substr(at).starts_with("{.");
    const size_t begin = std::exchange(at, end) + (isReal ? 2 : 1);
    const auto [entry, isNew] = known.try_emplace(source.substr(begin, end - begin));
    if (isNew) entry->second = evaluate(entry->first, arguments);
    isReal ? out << entry->second : out << std::llround(entry->second);
  }
  return out.str();
}

}  // namespace

SizedGraph::SizedGraph(std::string text) : text_(std::make_shared<const std::string>(std::move(text))) {
  while (std::string_view(*text_).substr(graphBegin_).starts_with(kCondition)) {
    const size_t begin = graphBegin_ + kCondition.size(),
                 end = std::min(text_->find('\n', begin), text_->size() - 1);
    conditions_.push_back(text_->substr(begin, end - begin));
    graphBegin_ = end + 1;
  }
}

bool SizedGraph::takes(const Tensors& arguments) const {
  return std::ranges::all_of(conditions_,
                             [&](const std::string& own) { return evaluate(own, arguments) == 1; });
}

Tensors SizedGraph::run(const Tensors& arguments, const Tensors& stored) const {
  std::vector<Shape> sizes;
  for (const Tensor& argument : arguments) sizes.push_back(argument.sizes().vec());
  std::unique_lock lock(recent_->mutex);
  auto& kept = recent_->executors;
  auto found = std::ranges::find_if(kept, [&](const auto& entry) { return entry.first == sizes; });
  if (found == kept.end()) {
    if (kept.size() == kKeptSizes) kept.pop_back();
    const std::string source = filledIn(std::string_view(*text_).substr(graphBegin_), arguments);
    found = kept.emplace(kept.begin(), sizes, std::make_shared<Executor>(parseGraph(source)));
  }
  const std::shared_ptr<const Executor> executor = found->second;
  lock.unlock();
  Tensors inputs = arguments;
  inputs.insert(inputs.end(), stored.begin(), stored.end());
  return executor->forward(std::move(inputs));
}

}  // namespace shardwright::passes
