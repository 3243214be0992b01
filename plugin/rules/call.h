#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace shardwright {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

/// An argument, by its position or its name in the schema.
struct Arg {
  Arg(int at) : position(at) {}
  Arg(const char* called) : name(called) {}
  int position = -1;
  const char* name = nullptr;
};

/// An operator with its arguments.
struct Call {
  c10::OperatorHandle op;
  Stack args;

  /// -1 if the schema has no such argument.
  int find(Arg arg) const;
  /// Whether the argument exists and is neither None nor an undefined tensor.
  bool given(Arg arg) const;
  const IValue& operator[](Arg arg) const;
  IValue& operator[](Arg arg) { return const_cast<IValue&>(std::as_const(*this)[arg]); }

  /// These four read an argument that is not given as undefined, empty, false and `otherwise`.
  Tensor tensor(Arg arg) const { return given(arg) ? (*this)[arg].toTensor() : Tensor(); }
  std::vector<int64_t> ints(Arg arg) const;
  bool flag(Arg arg) const { return given(arg) && (*this)[arg].toBool(); }
  double real(Arg arg, double otherwise = 0) const {
    return given(arg) ? (*this)[arg].toScalar().toDouble() : otherwise;
  }
  int64_t integer(Arg arg) const { return (*this)[arg].toInt(); }
  /// A dim argument, counted from the front of a tensor with `dims` dims.
  int64_t dim(Arg arg, int64_t dims) const { return c10::maybe_wrap_dim(integer(arg), dims); }
  /// Entry `k` of a backward operator's output_mask.
  bool wants(size_t k) const;

  Call with(Arg arg, IValue value) const;
  Stack run() const;
  Tensor result() const { return run().front().toTensor(); }
};

/// Calls f(tensor, element) on a defined tensor, or on each one in a list. Outside a list, element is -1.
/// Lists are judged by their elements: TorchScript's refined list types fail isOptionalTensorList.
template <class F>
void forEachTensor(const IValue& value, const F& f) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) f(value.toTensor(), -1);
  } else if (value.isList()) {
    const c10::ArrayRef<IValue> elements = value.toListRef();
    for (int k = 0; k < std::ssize(elements); ++k)
      if (elements[k].isTensor() && elements[k].toTensor().defined()) f(elements[k].toTensor(), k);
  }
}

/// Replaces each such tensor by f(tensor). A list is copied first, as the caller may still hold it.
template <class F>
void mapTensors(IValue& value, const F& f) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = f(value.toTensor());
  } else if (value.isList() && std::ranges::any_of(value.toListRef(), &IValue::isTensor)) {
    auto list = value.toList().copy();
    forEachTensor(value, [&](const Tensor& tensor, int k) { list.set(k, f(tensor)); });
    value = list;
  }
}

/// Whether autograd's engine is running a backward formula on this thread.
bool inBackward();

/// For a scope, inBackward gives this answer on this thread.
class AsIfInBackward {
 public:
  explicit AsIfInBackward(bool backward);
  ~AsIfInBackward();
  AsIfInBackward(const AsIfInBackward&) = delete;
  AsIfInBackward& operator=(const AsIfInBackward&) = delete;
};

}  // namespace shardwright
