// Reading a graph from text.
#include <ATen/ScalarOps.h>

#include <charconv>

#include "passes/ir/graph.h"
#include "plugin/layout/error.h"
#include "support/text.h"

namespace shardwright::passes {
namespace {

constexpr size_t kMaxGraphText = size_t{1} << 28, kMaxDims = 64;

std::optional<at::ScalarType> dtypeNamed(const std::string& name) {
  using enum at::ScalarType;
  for (const at::ScalarType dtype :
       {Float, BFloat16, Long, Half, Double, Bool, Int, Short, Char, Byte, UInt16, UInt32, UInt64,
        ComplexHalf, ComplexFloat, ComplexDouble, Float8_e4m3fn, Float8_e5m2})
    if (c10::getDtypeNames(dtype).first == name) return dtype;
  return std::nullopt;
}

const c10::Type& withoutOptional(const c10::Type& type) {
  return type.kind() == c10::TypeKind::OptionalType ? *type.containedType(0) : type;
}

class Parser {
 public:
  Graph parse(std::string_view all) {
    if (all.starts_with("\xEF\xBB\xBF")) all.remove_prefix(3);
    while (!all.empty()) {
      rest_ = all.substr(0, all.find('\n'));
      all.remove_prefix(std::min(rest_.size() + 1, all.size()));
      ++line_;
      if (!atEnd()) statement();
      if (!atEnd()) fail("the end of the line");
    }
    if (!returned_) fail("a line that starts with 'return'");
    if (!graph_.cotangents.empty() && (graph_.cotangents.size() != graph_.outputs.size() ||
                                       graph_.gradients.size() != graph_.inputs.size()))
      fail("one cotangent for each output and one gradient for each input");
    graph_.verify();
    return std::move(graph_);
  }

 private:
  [[noreturn]] void fail(std::string_view expected) const {
    refuse("line ", line_, " of the graph needs ", expected, " at '", rest_.substr(0, 40),
           "'. Correct it; docs/internals/graphs.md describes the format.");
  }

  bool atEnd() {
    while (!rest_.empty() && std::isspace(static_cast<unsigned char>(rest_[0])) != 0) rest_.remove_prefix(1);
    return rest_.empty() || rest_[0] == '#';
  }
  bool sees(char c) { return !atEnd() && rest_[0] == c; }
  bool takes(char c) { return sees(c) && (rest_.remove_prefix(1), true); }
  void expect(char c) {
    if (!takes(c)) fail(text("'", c, "'"));
  }

  std::string_view peekWord(std::string_view alsoIn = "_") {
    atEnd();
    size_t n = 0;
    while (n < rest_.size() && (std::isalnum(static_cast<unsigned char>(rest_[n])) != 0 ||
                                alsoIn.find(rest_[n]) != std::string_view::npos))
      ++n;
    return rest_.substr(0, n);
  }
  std::string_view word(std::string_view alsoIn = "_") {
    const std::string_view found = peekWord(alsoIn);
    if (found.empty()) fail("a name or a number");
    rest_.remove_prefix(found.size());
    return found;
  }
  bool takesWord(std::string_view wanted) { return support::lower(peekWord()) == wanted && (word(), true); }

  template <class F>
  void enclosed(char open, char close, const F& item) {
    expect(open);
    if (takes(close)) return;
    do item();
    while (takes(','));
    expect(close);
  }

  std::string quoted() {
    expect('"');
    std::string result;
    for (; !rest_.empty() && rest_[0] != '"'; rest_.remove_prefix(1)) {
      if (rest_[0] == '\\' && rest_.size() > 1) rest_.remove_prefix(1);
      result += rest_[0];
    }
    expect('"');
    return result;
  }

  IValue number() {
    const std::string_view digits = peekWord("+-.");
    const char *begin = digits.data(), *end = begin + digits.size();
    const auto reads = [&](auto& into) {
      const auto [stop, error] = std::from_chars(begin, end, into);
      return error == std::errc() && stop == end && (word("+-."), true);
    };
    if (int64_t whole = 0; reads(whole)) return whole;
    if (double real = 0; reads(real)) return real;
    fail("a number");
  }

  Shape shape() {
    Shape sizes;
    enclosed('[', ']', [&] {
      const IValue size = number();
      if (!size.isInt() || size.toInt() < 0 || sizes.size() == kMaxDims) fail("at most 64 whole sizes");
      sizes.push_back(size.toInt());
    });
    return sizes;
  }

  int definition() {
    if (takesWord("_")) return kNone;
    expect('%');
    const std::string name(word());
    expect(':');
    const auto dtype = dtypeNamed(support::lower(word()));
    if (!dtype) fail("a dtype such as float32");
    Type type = Type::dense(*dtype, shape());
    if (takesWord("strides")) type.strides = shape();
    if (type.strides.size() != type.sizes.size()) fail("one stride for each size");
    if (takesWord("varies")) enclosed('(', ')', [&] { type.varies.push_back(quoted()); });
    type.exact = takesWord("exact");
    const int value = graph_.add(std::move(type));
    if (!values_.emplace(name, value).second) fail(text("another name than %", name));
    return value;
  }

  int use() {
    if (takesWord("_")) return kNone;
    expect('%');
    const auto found = values_.find(std::string(peekWord()));
    if (found == values_.end()) fail("a value that is defined above");
    word();
    return found->second;
  }

  IValue scalar() {
    if (takesWord("true")) return true;
    if (takesWord("false")) return false;
    if (!takesWord("complex")) return number();
    std::vector<double> parts;
    enclosed('(', ')', [&] { parts.push_back(number().toScalar().toDouble()); });
    if (parts.size() != 2) fail("two parts of a complex number");
    return c10::complex<double>(parts[0], parts[1]);
  }

  // Lists nest no deeper than the schema's type does.
  IValue constant(const c10::Type& declared) {
    const c10::Type& type = withoutOptional(declared);
    if (&type != &declared && takesWord("none")) return {};
    switch (type.kind()) {
      case c10::TypeKind::ListType: {
        const c10::TypePtr element = type.containedType(0);
        c10::impl::GenericList list(element->kind() == c10::TypeKind::SymIntType ? c10::IntType::get()
                                                                                 : element);
        enclosed('[', ']', [&] { list.push_back(constant(*element)); });
        return list;
      }
      case c10::TypeKind::TensorType:
        return takesWord("_") ? Tensor() : at::native::wrapped_scalar_tensor(scalar().toScalar());
      case c10::TypeKind::StringType:
        return quoted();
      case c10::TypeKind::DeviceObjType: {
        std::string name;
        if (takesWord("device")) enclosed('(', ')', [&] { name = quoted(); });
        if (name.empty()) fail("a device such as device(\"cpu\")");
        return at::Device(name);
      }
      case c10::TypeKind::FloatType:
        return scalar().toScalar().toDouble();
      case c10::TypeKind::NumberType:
        return scalar();
      default:
        if (const auto dtype = dtypeNamed(support::lower(peekWord()))) return word(), *dtype;
        IValue value = scalar();
        if (type.kind() == c10::TypeKind::BoolType ? !value.isBool() : !value.isInt())
          fail("a " + type.str());
        return value;
    }
  }

  Argument argument(const c10::Argument& formal) {
    const c10::Type& type = withoutOptional(*formal.type());
    if (type.kind() == c10::TypeKind::TensorType && sees('%')) return Argument::of(use());
    const bool holdsTensors = type.kind() == c10::TypeKind::ListType &&
                              withoutOptional(*type.containedType(0)).kind() == c10::TypeKind::TensorType;
    if (!holdsTensors || !sees('[')) return Argument::fixed(constant(*formal.type()));
    const bool optional = type.containedType(0)->kind() == c10::TypeKind::OptionalType;
    Argument list{optional ? Argument::Kind::OptionalList : Argument::Kind::List};
    enclosed('[', ']', [&] { list.values.push_back(use()); });
    return list;
  }

  void call() {
    Values results;
    if (sees('%') || peekWord() == "_") {
      do results.push_back(definition());
      while (takes(','));
      expect('=');
    }
    const bool starts = takesWord("start");
    const std::string_view name = word("_:.");
    const auto& formals = findOperator(name).schema().arguments();
    Arguments args;
    enclosed('(', ')', [&] {
      if (args.size() == formals.size()) fail("no more arguments");
      args.push_back(argument(formals[args.size()]));
    });
    Node& node = graph_.nodes.emplace_back(makeNode(name, std::move(args), std::move(results)));
    node.backward = returned_;
    node.starts = starts;
    if (starts && !node.isCollective()) fail("a collective after 'start'");
  }

  template <class List>
  void uses(List& values) {
    if (atEnd()) return;
    do values.push_back(use());
    while (takes(','));
  }

  int named() { return sees('%') ? definition() : (fail("a value such as %x"), kNone); }

  void statement() {
    if (takesWord("input")) {
      graph_.inputs.push_back(named());
    } else if (takesWord("constant")) {
      graph_.constants.emplace_back(named(), Tensor());
    } else if (takesWord("cotangent")) {
      graph_.cotangents.push_back(definition());
    } else if (takesWord("return")) {
      uses(graph_.outputs);
      if (std::ranges::count(graph_.outputs, kNone) > 0) fail("a value for each output");
      returned_ = true;
    } else if (takesWord("gradients")) {
      uses(graph_.gradients);
    } else {
      call();
    }
  }

  Graph graph_;
  std::unordered_map<std::string, int> values_;
  std::string_view rest_;
  int line_ = 0;
  bool returned_ = false;
};

}  // namespace

Graph parseGraph(std::string_view text) {
  if (text.size() > kMaxGraphText) refuse("a graph's text may have 256 MiB at most. Split the model.");
  return Parser().parse(text);
}

}  // namespace shardwright::passes
