#include "plugin/dispatch/numbers.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include <array>

#include "plugin/comm/observer.h"

namespace shardwright {

bool isArithmetic(const c10::FunctionSchema& schema) {
  std::string_view name = schema.name();
  if (name.ends_with('_')) name.remove_suffix(1);
  constexpr std::array kNames{"aten::add", "aten::sub", "aten::mul", "aten::div"};
  return schema.overload_name() == "Tensor" && std::ranges::count(kNames, name) > 0;
}

void castNumber(const Tensor& piece, IValue& other) {
  const Tensor& number = other.toTensor();
  if (!number.unsafeGetTensorImpl()->is_wrapped_number() || number.scalar_type() != at::kDouble) return;
  if (!piece.is_cpu() || piece.scalar_type() != at::kFloat) return;
  // A graph should hold the number itself.
  if (Observer::active() != nullptr || at::areAnyTensorSubclassLike({piece, number})) return;
  Tensor cast = at::detail::empty_cpu({}, at::kFloat);
  *cast.mutable_data_ptr<float>() = static_cast<float>(*number.const_data_ptr<double>());
  other = std::move(cast);
}

}  // namespace shardwright
