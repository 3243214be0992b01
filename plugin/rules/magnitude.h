// Whether a number may scale each term of a pending sum in place of the sum.
#pragma once

#include "plugin/rules/call.h"

namespace shardwright {

/// Terms times a huge number, or over a tiny one, may become infinities of both signs, which add up to NaN.
/// An unknown number may be either.
enum class Magnitude : uint8_t { Unknown, Tiny, Moderate, Huge };

/// Known only for a Scalar, or a tensor that wraps a Python number. Reading any other could wait for a GPU.
inline Magnitude magnitudeOf(const IValue& value) {
  constexpr double kLimit = 0x1p32;
  const bool wraps = value.isTensor() && value.toTensor().defined() &&
                     value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
  if (wraps ? !value.toTensor().is_cpu() : !value.isScalar()) return Magnitude::Unknown;
  double size = 0;
  if (!wraps) {
    size = std::abs(value.toScalar().toComplexDouble());
  } else if (const Tensor& number = value.toTensor(); number.scalar_type() == at::kDouble) {
    size = std::abs(*number.const_data_ptr<double>());
  } else if (number.scalar_type() == at::kLong) {
    size = std::abs(static_cast<double>(*number.const_data_ptr<int64_t>()));
  } else {
    return Magnitude::Unknown;
  }
  return size < 1 / kLimit ? Magnitude::Tiny : size <= kLimit ? Magnitude::Moderate : Magnitude::Huge;
}

}  // namespace shardwright
