// Fused linear promotion for TorchScript modules whose authors placed the collectives themselves.
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/inliner.h>

#include "plugin/layout/error.h"
#include "plugin/layout/layout.h"
#include "plugin/operators.h"

namespace shardwright::passes::script {
namespace {

namespace jit = torch::jit;

bool isKind(const jit::Node* node, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, node->kind().toQualString()) > 0;
}

bool isConstant(const jit::Value* value, const c10::IValue& wanted) {
  const std::optional<c10::IValue> found = jit::toIValue(value);
  return found && !found->isTensor() && *found == wanted;
}

// Asking for a tensor's dtype, device or shape does not read its values.
bool hasOneReader(const jit::Value* value) {
  return std::ranges::count_if(value->uses(), [](const jit::Use& use) {
           return !isKind(use.user, {"prim::dtype", "prim::device", "aten::size", "aten::dim"}) &&
                  (use.offset != 1 || !isKind(use.user, {"aten::type_as", "aten::to"}));
         }) == 1;
}

// A cast to a dtype that is floating, or that only the run will tell, when bias_gradient checks it.
bool isFloatingCast(const jit::Node* node) {
  const auto dtype = isKind(node, {"aten::to"}) ? jit::toIValue(node->input(1)) : std::nullopt;
  return dtype ? dtype->isInt() && at::isFloatingType(dtype->toScalarType())
               : isKind(node, {"aten::to", "aten::type_as"});
}

// The sizes that a view or reshape is given, with -1 for those that are no constants. Otherwise none.
Shape sizesGivenTo(const jit::Node* node) {
  if (!isKind(node, {"aten::view", "aten::reshape"})) return {};
  if (const auto all = jit::toIValue(node->input(1))) return all->isIntList() ? all->toIntVector() : Shape();
  Shape sizes;
  if (const jit::Node* list = node->input(1)->node(); list->kind() == c10::prim::ListConstruct)
    for (const jit::Value* size : list->inputs())
      sizes.push_back(jit::constant_as<int64_t>(size).value_or(-1));
  return sizes;
}

// Whether the node only puts dims of one element in front of a vector.
bool addsLeadingDims(const jit::Node* node) {
  if (isKind(node, {"aten::unsqueeze"})) return isConstant(node->input(1), 0);
  const Shape sizes = sizesGivenTo(node);
  return !sizes.empty() &&
         std::all_of(sizes.begin(), sizes.end() - 1, [](int64_t size) { return size == 1; });
}

bool mayWrite(const jit::Node* node) {
  for (const jit::Block* block : node->blocks())
    if (std::any_of(block->nodes().begin(), block->nodes().end(), mayWrite)) return true;
  return isKind(node, {"prim::SetAttr", "prim::PythonOp", "prim::CallMethod", "prim::CallFunction"}) ||
         (node->maybeSchema() != nullptr && node->schema().is_mutable());
}

jit::Value* groupOf(const jit::Node* functional) {
  return functional->input(isKind(functional, {"_c10d_functional::all_reduce"}) ? 2 : 3);
}

class Promoter {
 public:
  Promoter(const jit::Module& module, jit::Graph& graph) : module_(module), graph_(graph) {}

  void visit(jit::Block* block) {
    for (auto next = block->nodes().begin(); next != block->nodes().end();) {
      jit::Node* node = *next++;
      for (jit::Block* inner : node->blocks()) visit(inner);
      if (!isKind(node, {"aten::add", "aten::add_"}) || node->inputs().size() != 3 ||
          !isConstant(node->input(2), 1))
        continue;
      if (!promote(node, 0) && isKind(node, {"aten::add"})) promote(node, 1);
    }
  }

 private:
  // The value of a chain of attributes that starts at the module.
  std::optional<c10::IValue> attribute(const jit::Value* value) const {
    if (value == graph_.inputs()[0]) return module_._ivalue();
    if (value->node()->kind() != c10::prim::GetAttr) return std::nullopt;
    const auto owner = attribute(value->node()->input());
    return owner ? std::optional(owner->toObject()->getAttr(value->node()->s(c10::attr::name)))
                 : std::nullopt;
  }

  // The sizes of a tensor that the module holds, or of a cast or transpose of one. Otherwise none.
  Shape sizesOf(const jit::Value* value) const {
    const jit::Node* node = value->node();
    if (isKind(node, {"aten::to", "aten::type_as", "aten::contiguous"})) return sizesOf(node->input(0));
    const auto parity = [&](size_t k) { return jit::constant_as<int64_t>(node->input(k)).value_or(0) & 1; };
    const bool swaps = isKind(node, {"aten::transpose"}) && jit::toIValue(node->input(1)) &&
                       jit::toIValue(node->input(2)) && parity(1) != parity(2);
    if (swaps || isKind(node, {"aten::t", "aten::numpy_T", "aten::mT"})) {
      Shape sizes = sizesOf(node->input(0));
      std::ranges::reverse(sizes);
      return sizes;
    }
    const auto held = attribute(value);
    return held && held->isTensor() ? held->toTensor().sizes().vec() : Shape();
  }

  static bool isMovable(const jit::Value* value, const jit::Node* before) {
    const jit::Node* node = value->node();
    return node->kind() == c10::prim::Param || node->kind() == c10::prim::Constant ||
           node->isBefore(before) || (node->kind() == c10::prim::GetAttr && isMovable(node->input(), before));
  }

  // The same value, made at the insertion point if it was only made later.
  jit::Value* early(jit::Value* value) {
    jit::Node* node = value->node();
    if (node->kind() == c10::prim::Param || node->isBefore(graph_.insertPoint())) return value;
    return graph_.insertNode(graph_.createClone(node, [&](jit::Value* input) { return early(input); }))
        ->output();
  }

  struct Chain {
    jit::Node *product = nullptr, *sum = nullptr;
    /// The rows' length after the last reshape, where the code states it.
    int64_t width = -1;
  };

  // Follows `value` back through one sum over ranks to a product. Nothing else may look at the steps.
  static Chain chainBehind(jit::Value* value, const jit::Block* block) {
    Chain chain;
    bool reshaped = false;
    for (; hasOneReader(value) && value->node()->owningBlock() == block; value = value->node()->input(0)) {
      jit::Node* node = value->node();
      if (isKind(node, {"aten::matmul", "aten::mm"})
              ? node->inputs().size() == 2
              : isKind(node, {"aten::linear"}) && node->input(2)->mustBeNone())
        return chain.product = node, chain;
      // After a scatter along a later dim, a reshape could make a row out of parts of several.
      const bool sums =
          isKind(node, {"shardwright::all_reduce"}) ||
          (isKind(node, {"shardwright::reduce_scatter"}) && (!reshaped || isConstant(node->input(3), 0))) ||
          (isKind(node, {"_c10d_functional::all_reduce", "_c10d_functional::reduce_scatter_tensor"}) &&
           isConstant(node->input(1), "sum") && groupOf(node)->type()->cast<c10::StringType>());
      const bool reshapes =
          isKind(node, {"aten::view", "aten::reshape", "aten::flatten", "aten::unflatten"}) &&
          !(isKind(node, {"aten::view"}) && node->input(1)->type()->cast<c10::IntType>());
      if (const Shape sizes = sizesGivenTo(node); !reshaped && !sizes.empty()) chain.width = sizes.back();
      if (sums && chain.sum == nullptr) {
        chain.sum = node;
      } else if (!reshapes && !isFloatingCast(node) &&
                 !isKind(node, {"aten::contiguous", "_c10d_functional::wait_tensor"})) {
        break;
      }
      reshaped |= reshapes;
    }
    return {};
  }

  bool promote(jit::Node* add, size_t side) {
    jit::Value *sum = add->input(side), *addend = add->input(1 - side), *bias = addend;
    const Chain chain = chainBehind(sum, add->owningBlock());
    if (chain.sum == nullptr) return false;
    for (const jit::Node* between = chain.product; between != add; between = between->next())
      if (mayWrite(between)) return false;
    while (isFloatingCast(bias->node()) || addsLeadingDims(bias->node())) bias = bias->node()->input(0);
    const bool linear = isKind(chain.product, {"aten::linear"});
    const Shape sizes = sizesOf(chain.product->input(1));
    if (sizes.size() != 2 || !attribute(bias) || sizesOf(bias) != Shape{sizes[linear ? 0 : 1]}) return false;
    if (chain.width >= 0 && chain.width != sizesOf(bias)[0]) return false;
    const bool ours = std::string_view(chain.sum->kind().toQualString()).starts_with("shardwright");
    const auto group =
        ours ? std::vector{chain.sum->input(1), chain.sum->input(2)} : std::vector{groupOf(chain.sum)};
    if (!std::ranges::all_of(group, [&](const jit::Value* name) { return isMovable(name, chain.product); }))
      return false;

    const auto call = [&](const char* name, const std::vector<jit::NamedValue>& arguments) {
      return graph_.insert(c10::Symbol::fromQualString(name), arguments);
    };
    const jit::WithInsertPoint atProduct(chain.product);
    jit::Value* weight = linear ? chain.product->input(1) : call("aten::t", {chain.product->input(1)});
    std::vector<jit::NamedValue> arguments{early(bias), weight};
    for (jit::Value* name : group) arguments.emplace_back(early(name));
    jit::Value* own = call("shardwright::addend", arguments);
    chain.product->output()->replaceAllUsesWith(
        call("shardwright::fused_linear", {chain.product->input(0), weight, own}));
    const jit::WithInsertPoint atAdd(add);
    jit::Value* result = call("shardwright::bias_gradient", {add->input(side), addend});
    if (isKind(add, {"aten::add_"})) result = call("aten::type_as", {result, add->input(0)});
    add->output()->replaceAllUsesWith(result);
    add->destroy();
    return true;
  }

  const jit::Module& module_;
  jit::Graph& graph_;
};

void promoteScript(const c10::OperatorHandle& /*op*/, jit::Stack* stack) {
  c10::IValue& given = stack->back();
  if (!given.isModule())
    refuse("promote_script needs a TorchScript module. Pass one from torch.jit.script or trace.");
  const jit::Module module = jit::Module(given.toObject()).clone(/*inplace=*/true);
  const std::shared_ptr<jit::Graph> graph = module.get_method("forward").graph();
  jit::Inline(*graph);
  Promoter(module, *graph).visit(graph->block());
  jit::EliminateDeadCode(graph);
  given = module._ivalue();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def("promote_script(Any module) -> Any", torch::CppFunction::makeFromBoxedFunction<&promoteScript>());
}

}  // namespace shardwright::passes::script
