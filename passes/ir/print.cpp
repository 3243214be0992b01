// Writing a graph as text.
#include <charconv>
#include <iomanip>
#include <sstream>

#include "passes/ir/graph.h"
#include "plugin/layout/notation.h"

namespace shardwright::passes {
namespace {

class Printer {
 public:
  explicit Printer(const Graph& graph) : graph_(graph), names_(graph.types.size(), kNone) {}

  std::string print() {
    for (const int value : graph_.inputs) declare("input", value);
    for (const auto& constant : graph_.constants) declare("constant", constant.first);
    part(false, "return", graph_.outputs);
    for (const int value : graph_.cotangents) declare("cotangent", value);
    if (!graph_.cotangents.empty()) part(true, "gradients", graph_.gradients);
    return out_.str();
  }

 private:
  template <class Items, class F>
  void joined(const Items& items, const F& f) {
    const char* separator = "";
    for (const auto& item : items) {
      out_ << std::exchange(separator, ", ");
      f(item);
    }
  }

  void name(int value) { value == kNone ? out_ << "_" : out_ << "%" << names_[value]; }

  void define(int value) {
    if (value == kNone) return name(value);
    names_[value] = next_++;
    const Type& type = graph_.types[value];
    name(value);
    out_ << ": " << c10::getDtypeNames(type.dtype).first << shapeText(type.sizes);
    if (!type.isContiguous()) out_ << " strides" << shapeText(type.strides);
    if (!type.varies.empty()) {
      out_ << " varies(";
      joined(type.varies, [&](const std::string& axis) { out_ << std::quoted(axis); });
      out_ << ")";
    }
    if (type.exact) out_ << " exact";
  }

  void declare(const char* word, int value) {
    out_ << word << " ";
    define(value);
    out_ << "\n";
  }

  void real(double number) {
    std::array<char, 32> digits{};
    const std::string_view written(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
    out_ << written << (written.find_first_of(".en") == std::string_view::npos ? ".0" : "");
  }

  void constant(const IValue& value) {
    if (value.isDouble()) {
      real(value.toDouble());
    } else if (value.isComplexDouble()) {
      out_ << "complex(";
      joined(std::array{value.toComplexDouble().real(), value.toComplexDouble().imag()},
             [&](double part) { real(part); });
      out_ << ")";
    } else if (value.isString()) {
      out_ << std::quoted(value.toStringRef());
    } else if (value.isDevice()) {
      out_ << "device(" << std::quoted(value.toDevice().str()) << ")";
    } else if (value.isList()) {
      out_ << "[";
      joined(value.toListRef(), [&](const IValue& element) { constant(element); });
      out_ << "]";
    } else if (value.isTensor()) {
      value.toTensor().defined() ? constant(value.toTensor().item()) : name(kNone);
    } else if (value.isNone() || value.isInt() || value.isBool()) {
      out_ << value;
    } else {
      out_ << "<" << value.tagKind() << ">";
    }
  }

  void argument(const Argument& arg, const c10::Argument& formal) {
    if (arg.kind == Argument::Kind::Value) return name(arg.value());
    if (arg.kind != Argument::Kind::Constant) {
      out_ << "[";
      joined(arg.values, [&](int value) { name(value); });
      out_ << "]";
    } else if (arg.constant.isInt() && formal.real_type()->str().starts_with("ScalarType")) {
      out_ << c10::getDtypeNames(arg.constant.toScalarType()).first;
    } else {
      constant(arg.constant);
    }
  }

  static bool isDefault(const Argument& arg, const c10::Argument& formal) {
    const std::optional<IValue>& usual = formal.default_value();
    if (arg.kind != Argument::Kind::Constant || !usual || arg.constant.isTensor()) return false;
    return usual->tagKind() == arg.constant.tagKind() && *usual == arg.constant;
  }

  void part(bool backward, const char* word, const std::vector<int>& results) {
    for (const Node& node : graph_.nodes) {
      if (node.backward != backward) continue;
      if (std::ranges::count(node.results, kNone) < std::ssize(node.results)) {
        joined(node.results, [&](int value) { define(value); });
        out_ << " = ";
      }
      out_ << (node.starts ? "start " : "") << node.op.operator_name() << "(";
      const auto& formals = node.op.schema().arguments();
      size_t count = formals.size();
      while (count > 0 && isDefault(node.args[count - 1], formals[count - 1])) --count;
      for (size_t k = 0; k < count; ++k) {
        out_ << (k == 0 ? "" : ", ");
        argument(node.args[k], formals[k]);
      }
      out_ << ")\n";
    }
    out_ << word << (results.empty() ? "" : " ");
    joined(results, [&](int value) { name(value); });
    out_ << "\n";
  }

  const Graph& graph_;
  std::vector<int> names_;
  int next_ = 0;
  std::ostringstream out_;
};

}  // namespace

std::string graphText(const Graph& graph) { return Printer(graph).print(); }

}  // namespace shardwright::passes
