// One training step on one device, as a list of operator calls on tensors without data.
#pragma once

#include "plugin/layout/layout.h"
#include "plugin/rules/work.h"
#include "plugin/tensor/dry_run.h"

namespace shardwright::model_search {

struct TensorFacts {
  Shape shape, strides;
  int64_t offset = 0;
  at::ScalarType dtype = at::kFloat;
  /// The tensor whose memory this one views; itself if it owns some.
  int root = 0;
  /// Where it was made; -1 for what existed before the step.
  int segment = -1;
  bool backward = false;
  /// The parameter that it is, or is a view or cast of.
  int parameter = -1;
  /// Made from no parameter, buffer or input, and so not sharded in a real step.
  bool plain = false;

  int64_t elementBytes() const { return static_cast<int64_t>(c10::elementSize(dtype)); }
};

/// A plain tensor with that geometry and no memory.
Tensor ghostOf(const TensorFacts& facts);

/// An operator with its arguments' geometry. Calls that agree in both share one.
struct Signature {
  Call call;
  /// The operator's name without namespace and overload.
  std::string name;
  bool backward = false;
  /// A result that is undefined has no value.
  std::vector<std::optional<TensorFacts>> results;
  Work work;
  /// Its sharded code may ask how the forward operator's inputs lay.
  bool takesHints = false;
  mutable DryRun::HookLog hookLog;
  /// A warning has said that its price is a guess.
  mutable bool guessed = false;
  /// Per operand, whether the kernel passes over all of it. It does not for a table that it looks rows up in.
  std::vector<bool> streamed;
};

struct Event {
  enum class Kind : uint8_t {
    Operator,  ///< `subject` is its signature.
    Gradient,  ///< Autograd has summed the gradient `operands[0]` of the tensor `subject`.
    Free,      ///< The memory of the tensor `subject` is released.
    Place,     ///< The parameter `subject` is about to be used for the first time.
  };
  Kind kind = Kind::Operator;
  int subject = 0;
  int segment = 0;
  bool backward = false;
  /// Tensors, in the order of the arguments. -1 is a Python number or an undefined result.
  std::vector<int> operands, results;
  /// In a backward formula, the forward operator's first two inputs.
  std::array<int, 2> hints{-1, -1};
};

/// One call of a block, or the code before, between or after the blocks.
struct Segment {
  /// Empty outside the blocks.
  std::string block;
  std::vector<int> outputs;
};

struct NamedTensor {
  std::string name;
  int tensor = 0;
};

struct Trace {
  std::vector<TensorFacts> tensors;
  std::vector<Signature> signatures;
  std::vector<Event> events;
  std::vector<Segment> segments{1};
  std::vector<NamedTensor> parameters, inputs;
};

}  // namespace shardwright::model_search
