// The seam between the sliced cross entropy and a vendor's kernels for it.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/fused/logit_rows.h"

namespace shardwright::fused {

class LogitEngine {
 public:
  virtual ~LogitEngine() = default;
  /// If so, that device also multiplies half precision into float32.
  virtual bool runsOn(at::Device device) = 0;
  virtual void run(const LogitRows& rows, at::ScalarType dtype, at::Device device) = 0;

  /// Null in a build without one.
  static inline LogitEngine* installed = nullptr;
};

}  // namespace shardwright::fused
