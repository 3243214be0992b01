// Moves activations, their gradients and bias gradients into the matrix products beside them.
#include "passes/ir/product.h"
#include "passes/transforms/passes.h"

namespace shardwright::passes {
namespace {

bool isTanhForm(const IValue& approximation) { return approximation.toStringRef() == "tanh"; }

class EpilogueFuser {
 public:
  explicit EpilogueFuser(Graph& whole) : graph_(whole), trains_(!whole.cotangents.empty()) {}

  void run() {
    for (int n = graph_.begin(true); n < graph_.size(); ++n)
      if (isSumOfRows(graph_[n])) rowSums_.try_emplace(graph_.beforeReshapes(graph_[n].operand(0)), n);
    for (int n = 0; n < graph_.size(); ++n) {
      const Node& node = graph_[n];
      if (node.is("aten::relu") || (node.is("aten::gelu") && isTanhForm(node.constant(1)))) {
        fuseActivation(n, node.is("aten::relu"));
      } else if (node.is("aten::threshold_backward") && isNumber(node.constant(2), 0)) {
        fuseSlope(n, "relu");
      } else if (node.is("aten::gelu_backward") && isTanhForm(node.constant(2))) {
        fuseSlope(n, "gelu_tanh");
      }
    }
    for (int n = graph_.begin(true); n < graph_.size(); ++n)
      if (graph_[n].is("aten::mm") && !graph_.isErased(n)) fuseBiasGradient(n);
    graph_.commit();
  }

 private:
  bool isSteady(int value) const { return value != kNone && graph_.lastWrite(value) == kNone; }
  bool isRows(int value, int64_t width) const {
    const Type& type = graph_.type(value);
    return type.dims() > 0 && type.sizes.back() == width && type.isContiguous() &&
           at::isFloatingType(type.dtype);
  }

  bool isSumOfRows(const Node& node) const {
    if (!node.is("aten::sum.dim_IntList") || !node.constant(1).isIntList() || !node.constant(3).isNone() ||
        !isSteady(node.operand(0)))
      return false;
    const Shape dims = node.constant(1).toIntVector();
    for (int64_t d = 0; d < std::ssize(dims); ++d)
      if (dims[d] != d) return false;
    return !dims.empty() && std::ssize(dims) + 1 == graph_.type(node.operand(0)).dims();
  }

  // The node that made the matrix of which `value` is a reshape with the same rows, or kNone.
  int matrixMaker(int value) const {
    if (!isSteady(value)) return kNone;
    const int matrix = graph_.beforeReshapes(value), n = graph_.producer(matrix);
    const Type& type = graph_.type(matrix);
    return n != kNone && !graph_.isErased(n) && type.dims() == 2 && isRows(value, type.sizes[1]) ? n : kNone;
  }

  void fuseActivation(int n, bool relu) {
    const int operand = graph_[n].operand(0), at = matrixMaker(operand);
    if (!isLinear(graph_, at)) return;
    const Node& product = graph_[at];
    const Type& type = graph_.type(product.result());
    const bool alone = graph_.isOnlyPath(operand);
    if (relu && !alone) return;

    Arguments args = linearOf(graph_, at, at).arguments();
    args.push_back(Argument::fixed(relu ? "relu" : "gelu_tanh"));
    Values results{graph_.add(type)};
    if (!alone) results.push_back(product.result());
    if (relu && trains_)
      results.push_back(masks_[graph_[n].result()] = graph_.add(Type::dense(at::kByte, {0})));
    graph_.emit(at, results.size() == 1 ? "shardwright::fused_linear" : "shardwright::fused_linear_forward",
                std::move(args), results);
    graph_.emitView(n, results[0], graph_.type(operand).sizes, graph_[n].result());
    graph_.erase(at);
    graph_.erase(n);
  }

  // Gives the job of the sum over the rows of `value`, if there is one after node `n`, to the vector `sums`.
  bool takeOverRowSum(int n, int value, int sums) {
    const auto found = rowSums_.find(graph_.beforeReshapes(value));
    if (found == rowSums_.end() || found->second < n || graph_.isErased(found->second)) return false;
    const Node& sum = graph_[found->second];
    if (!isRows(sum.operand(0), graph_.type(sums).sizes[0])) return false;
    graph_.emitView(found->second, sums, graph_.type(sum.result()).sizes, sum.result());
    graph_.erase(found->second);
    return true;
  }

  void fuseSlope(int n, const char* activation) {
    const int gradient = graph_[n].operand(0), saved = graph_[n].operand(1), at = matrixMaker(gradient);
    if (at == kNone || !graph_[at].is("aten::mm") || !graph_.isOnlyPath(gradient) || !isSteady(saved) ||
        !graph_.type(saved).matches(graph_.type(gradient)) || !isSteady(graph_[at].operand(0)) ||
        !isSteady(graph_[at].operand(1)))
      return;
    const Type& type = graph_.type(graph_[at].result());
    const auto mask = masks_.find(graph_.beforeReshapes(saved));
    const int rows = graph_.add(type), sums = graph_.add(Type::dense(type.dtype, {type.sizes[1]}));
    const int matrix = graph_.emitView(n, saved, type.sizes);
    graph_.emit(n, "shardwright::fused_linear_input_gradient",
                {graph_[at].args[0], graph_[at].args[1], Argument::of(matrix),
                 Argument::of(mask == masks_.end() ? kNone : mask->second), Argument::fixed(activation)},
                {rows, sums});
    graph_.emitView(n, rows, graph_.type(gradient).sizes, graph_[n].result());
    takeOverRowSum(n, graph_[n].result(), sums);
    graph_.erase(n);
  }

  void fuseBiasGradient(int n) {
    const int turned = graph_[n].operand(0), maker = turned == kNone ? kNone : graph_.producer(turned);
    if (maker == kNone || !graph_[maker].is("aten::t")) return;
    const int gradient = graph_[maker].operand(0);
    const Type& type = graph_.type(gradient);
    const int sums = graph_.add(Type::dense(type.dtype, {type.sizes.back()}));
    if (!takeOverRowSum(n, gradient, sums)) return;
    graph_.emit(n, "shardwright::fused_linear_weight_gradient", {Argument::of(gradient), graph_[n].args[1]},
                {graph_[n].result(), sums});
    graph_.erase(n);
  }

  Rewrite graph_;
  bool trains_;
  /// By the value whose rows are summed, and by ReLU's result.
  std::unordered_map<int, int> rowSums_, masks_;
};

}  // namespace

void fuseEpilogues(Graph& graph) { EpilogueFuser(graph).run(); }

}  // namespace shardwright::passes
