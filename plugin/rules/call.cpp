#include "plugin/rules/call.h"

#include <torch/csrc/autograd/function.h>

namespace shardwright {
namespace {

thread_local std::optional<bool> pretended;

}  // namespace

int Call::find(Arg arg) const {
  if (arg.name == nullptr) return arg.position < std::ssize(args) ? arg.position : -1;
  return op.schema().argumentIndexWithName(arg.name).value_or(-1);
}

bool Call::given(Arg arg) const {
  const int at = find(arg);
  return at >= 0 && !args[at].isNone() && (!args[at].isTensor() || args[at].toTensor().defined());
}

const IValue& Call::operator[](Arg arg) const {
  const int at = find(arg);
  TORCH_CHECK(at >= 0, "[shardwright] a rule reads an argument that ", op.schema(), " does not have");
  return args[at];
}

std::vector<int64_t> Call::ints(Arg arg) const {
  if (!given(arg)) return {};
  const IValue& value = (*this)[arg];
  return value.isList() ? value.toIntVector() : std::vector<int64_t>{value.toInt()};
}

bool Call::wants(size_t k) const { return (*this)["output_mask"].toListRef()[k].toBool(); }

Call Call::with(Arg arg, IValue value) const {
  Call changed = *this;
  changed[arg] = std::move(value);
  return changed;
}

Stack Call::run() const {
  Stack stack = args;
  op.callBoxed(stack);
  return stack;
}

bool inBackward() { return pretended.value_or(static_cast<bool>(torch::autograd::get_current_node())); }

AsIfInBackward::AsIfInBackward(bool backward) { pretended = backward; }
AsIfInBackward::~AsIfInBackward() { pretended.reset(); }

}  // namespace shardwright
