// A rule names the factors of a call's operands and results, as an einsum does.
#pragma once

#include <functional>

#include "plugin/layout/layout.h"
#include "plugin/rules/call.h"

namespace shardwright {

struct Factor {
  /// What splitting the factor takes.
  enum class Kind : uint8_t {
    Free,      ///< Nothing. Every result must have the factor.
    Sum,       ///< Nothing, but a result without the factor is a pending sum.
    Masked,    ///< Like Sum, and the rule's hook must run, because it matters which indices a rank has.
    Exchange,  ///< The hook must run, and it communicates: statistics or halos.
  };
  Kind kind = Kind::Free;
  int64_t size = 1;
  std::string name;

  bool needsHook() const { return kind == Kind::Masked || kind == Kind::Exchange; }
  bool sums() const { return kind == Kind::Sum || kind == Kind::Masked; }
};

/// One dim of an operand or result. Without a factor it must be whole.
struct Dim {
  int factor = -1;
  /// The dim is the factor times a block of this size, as channels are groups times channels per group.
  int64_t inner = 1;
  /// The dim has its own size and keeps its own split; the hook lines it up with the others.
  bool loose = false;

  Dim times(int64_t block) const { return {factor, block, loose}; }
  Dim loosely() const { return {factor, inner, true}; }
};

/// Dims past the end of the list are whole.
using Dims = std::vector<Dim>;

/// Which dim has `factor`, or -1.
int dimOf(const Dims& dims, int factor);

/// How a pending sum in an operand can pass through the operator.
enum class Linearity : uint8_t {
  None,
  Term,        ///< Linear in all such operands together. A whole one joins the sum on one rank.
  Multiplier,  ///< Linear in this operand while the others are whole.
  Unread,      ///< Only the operand's shape matters.
};

struct Operand {
  int arg = 0, element = -1;
  Shape shape;
  Dims dims;
  bool broadcasts = false;
  Linearity linearity = Linearity::None;
  /// A bias: where the result is a pending sum, one rank adds it.
  bool addend = false;
  /// The operator may write to this argument, but this call does not.
  bool untouched = false;
  /// Gives a piece the strides or the alignment that the kernel takes for granted.
  Tensor (*prepare)(const Tensor&) = nullptr;
  /// What trial calls fill it with, where a kernel would trust zeros that are not valid.
  std::optional<int> fill;
};

struct Result {
  Dims dims;
  /// Each rank computes all of it, whichever factors are split.
  bool independent = false;
};

class Rule;

/// What a rank knows when it runs a rule's hook.
struct Local : Call {
  const Rule& rule;
  const Mesh& mesh;
  /// Per mesh axis; `dim` is the factor that the axis splits.
  const Placements& factors;
  /// For `onPieces` only: the first result's piece.
  Shape resultShape;
  at::ScalarType resultType = at::ScalarType::Undefined;

  /// The layout of result `k`, given its global shape. A loose dim's split is the hook's to replace.
  LayoutPtr layout(size_t k, Shape shape) const;

  std::vector<const Axis*> axes(const Dims& dims) const;
  IndexSet indices(Dim dim, const Coordinates& at) const;
  /// The global indices that this rank has.
  Tensor indices(Dim dim, at::Device device) const;
};

/// Built anew for each distinct call, and then cached. It may read any argument but the values of tensors
/// and floats; see Entry::readsScalars.
class Rule {
 public:
  explicit Rule(const Call& call, LayoutPtr hint = nullptr);

  /// Valid only while the rule is being built.
  const Call& call() const { return *call_; }
  /// In a backward formula, the layout that the forward input had; else null. See Entry::usesHint.
  const LayoutPtr& hint() const { return hint_; }
  Shape shape(Arg arg) const { return call_->tensor(arg).sizes().vec(); }
  int64_t dims(Arg arg) const { return call_->tensor(arg).dim(); }

  Dim factor(Factor::Kind kind = Factor::Kind::Free);
  Dims factors(int64_t count, Factor::Kind kind = Factor::Kind::Free);
  /// The factor of that name, which is created at its first use.
  Dim named(const std::string& name);
  void setKind(Dim dim, Factor::Kind kind) { factors_[dim.factor].kind = kind; }

  /// An argument that is not given is passed over. For a list, `element` picks one tensor and -1 all.
  Rule& in(Arg arg, const Dims& dims, int element = -1);
  /// The operand lines up with the end of `dims`, and may have size 1 where the factor is larger.
  Rule& broadcast(Arg arg, const Dims& dims, int element = -1);
  /// Results count across lists. The last one given stands for all the rest.
  Rule& out(Dims dims, bool independent = false);
  /// An int or int[] argument that holds the sizes of these dims, and so differs from rank to rank.
  Rule& sizes(Arg arg, Dims dims);
  Rule& linear(Arg arg, Linearity linearity = Linearity::Term);
  Rule& addend(Arg arg);
  Rule& untouched(Arg arg);
  Rule& prepares(Arg arg, Tensor (*prepare)(const Tensor&));
  Rule& fills(Arg arg, int value);
  /// Unless `condition` holds, the rule does not cover this call, or the call is an error.
  bool require(bool condition);
  /// Reads text such as "m k, k n -> m n". See docs/reference/rules.md.
  Rule& einsum(const std::string& notation);
  Dims parse(const std::string& names);

  /// One of these runs instead of the operator when a Masked or Exchange factor is split. `onPieces` takes
  /// and returns this rank's pieces. `across` takes and returns sharded tensors.
  std::function<Stack(const Local&)> onPieces;
  std::function<Stack(const Local&)> across;
  /// The operator or hook runs even on a rank whose share of some factor is empty.
  bool runsOnEmpty = false;
  /// There it runs on one index of zeros instead, for the sake of its independent results.
  bool padsEmpty = false;
  /// The other arguments do not suit smaller Exchange factors, as topk's k does not.
  bool needsTrueSizes = false;
  /// The kernel ignores strides, so each piece must be dense, and in its tensor's order in memory.
  bool needsDensePieces = false;
  /// The result is the operand in another dtype or place, and a parameter if that is one.
  bool standsForOperand = false;
  /// Where this operand had a split that gave way, a pending result is scattered to it. -1 for none.
  int lendsSplit = -1;
  /// In backward, an operand that is split along a summed factor is a gradient that the formula's other
  /// product needs whole, or an input that forward has gathered: either way, gathering it costs nothing more.
  bool sharesGathers = false;

  /// On one device. Only for arithmetic that the factors do not show, such as a sliding window's; see workOf.
  std::optional<double> multiplyAdds;
  /// The products are attention's, which kernels run at a lower rate.
  bool attends = false;

  using Steps = std::vector<std::function<void(Rule&)>>;
  /// Runs the steps and works out the factors' sizes. Returns whether the rule covers the call.
  bool build(const Steps& steps);

  const std::vector<Factor>& allFactors() const { return factors_; }
  /// Every defined tensor among the arguments, in order.
  const std::vector<Operand>& operands() const { return operands_; }
  const std::vector<Result>& results() const { return results_; }
  const Result& result(size_t k) const { return results_[std::min(k, results_.size() - 1)]; }
  bool canSplit(int factor) const;
  /// Rewrites the `sizes` arguments for the given size of each factor.
  void resize(IValue* args, const Shape& factorSizes) const;

 private:
  template <class F>
  Rule& each(Arg arg, int element, const F& f);
  bool bind(const Dims& dims, const Shape& shape, bool broadcasts, std::vector<bool>& known);

  const Call* call_;
  LayoutPtr hint_;
  std::vector<Factor> factors_;
  std::vector<Operand> operands_;
  std::vector<Result> results_;
  std::vector<std::pair<int, Dims>> sizeArguments_;
  bool covers_ = true;
};

/// The layout of a result with the given global shape, when the mesh's axes split these factors.
LayoutPtr resultLayout(const Rule& rule, const Mesh& mesh, const Placements& factors, const Result& result,
                       Shape shape);

/// Throws, naming the fault, unless `notation` is well formed and fits the schema.
void checkNotation(const std::string& notation, const std::string& reduced,
                   const c10::FunctionSchema& schema);

}  // namespace shardwright
