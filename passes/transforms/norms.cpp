// Makes one call of an RMS norm that a model spells out: x * rsqrt(mean(x ** 2) + eps) * weight.
#include "passes/ir/rewrite.h"
#include "passes/transforms/passes.h"

namespace shardwright::passes {
namespace {

class NormFuser {
 public:
  explicit NormFuser(Graph& whole) : graph_(whole) {}

  void run() {
    for (int n = 0; n < graph_.size(); ++n)
      if (graph_[n].is("aten::pow.Tensor_Scalar") && isNumber(graph_[n].constant(1), 2)) fuseFrom(n);
    graph_.commit();
  }

 private:
  bool givesLike(int n, int value) const {
    return graph_.type(graph_[n].result()).matches(graph_.type(value));
  }

  bool isMeanOfRows(const Node& mean, int64_t dims) const {
    const Shape over = mean.constant(1).isIntList() ? mean.constant(1).toIntVector() : Shape();
    return (over == Shape{-1} || over == Shape{dims - 1}) && mean.constant(2).toBool() &&
           mean.constant(3).isNone();
  }

  // The half-precision value that `wide` was cast from and that node `back` casts to again, or kNone.
  int narrowSource(int wide, int back) const {
    const int cast = graph_.producer(wide);
    if (back == kNone || cast == kNone || !graph_[back].isCast() || !graph_[cast].isCast()) return kNone;
    const int source = graph_[cast].operand(0);
    const at::ScalarType dtype = graph_.type(source).dtype;
    return (dtype == at::kHalf || dtype == at::kBFloat16) && graph_.type(wide).dtype == at::kFloat &&
                   givesLike(back, source) && graph_.type(source).isContiguous() &&
                   graph_.lastWrite(source) < cast && graph_.lastWrite(wide) == kNone
               ? source
               : kNone;
  }

  // The nodes that add eps to the mean and take the root. PyTorch's own rms_norm adds in place.
  std::pair<int, int> sumAndRoot(int mean) const {
    if (const int sum = graph_.soleUser(mean, "aten::add.Tensor"); sum != kNone || mean == kNone)
      return {sum, graph_.soleUser(sum, "aten::rsqrt")};
    const int value = graph_[mean].result();
    const Values& users = graph_.users(value);
    if (users.size() != 2 || graph_.escapes(value) || !graph_[users[0]].is("aten::add_.Scalar") ||
        !graph_[users[1]].is("aten::rsqrt"))
      return {kNone, kNone};
    return {users[0], users[1]};
  }

  void fuseFrom(int square) {
    const int mean = graph_.soleUser(square, "aten::mean.dim");
    const auto [sum, root] = sumAndRoot(mean);
    const int scaled = graph_.soleUser(root, "aten::mul.Tensor");
    int input = graph_[square].operand(0), weight = kNone;
    if (scaled == kNone || input == kNone || graph_.otherOperand(scaled, root) != input) return;
    const Type& type = graph_.type(input);
    const IValue& term = graph_[sum].constant(1);
    const IValue eps = term.isTensor() && term.toTensor().defined() ? term.toTensor().item() : term;
    if ((type.dtype != at::kFloat && type.dtype != at::kDouble) || type.dims() == 0 || type.bytes() == 0 ||
        !type.isContiguous() || !givesLike(scaled, input) || graph_.lastWrite(input) > square ||
        !isMeanOfRows(graph_[mean], type.dims()) || !eps.isDouble() || !isNumber(graph_[sum].constant(2), 1))
      return;

    // In half precision the weight stays outside, since the model rounds before it multiplies.
    std::vector<int> steps{square, mean, sum, root, scaled};
    const int back = graph_.soleUser(scaled, "aten::_to_copy"),
              weighted = graph_.soleUser(scaled, "aten::mul.Tensor");
    if (const int source = narrowSource(input, back); source != kNone) {
      input = source;
      steps.push_back(back);
    } else if (const int factor = weighted == kNone ? kNone : graph_.otherOperand(weighted, scaled);
               factor != kNone && graph_.type(factor).matches(Type::dense(type.dtype, {type.sizes.back()})) &&
               givesLike(weighted, input)) {
      weight = factor;
      steps.push_back(weighted);
    }
    graph_.emit(steps.back(), "shardwright::rms_norm",
                {Argument::of(input), Argument::of(weight), Argument::fixed(eps)},
                {graph_[steps.back()].result()});
    for (const int step : steps) graph_.erase(step);
  }

  Rewrite graph_;
};

}  // namespace

// In training, backward reads a norm's steps, or repeats them and must find the same values.
void fuseNorms(Graph& graph) {
  if (graph.cotangents.empty()) NormFuser(graph).run();
}

}  // namespace shardwright::passes
