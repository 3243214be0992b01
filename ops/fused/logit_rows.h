// The work on one slice of a sliced cross entropy, as a GPU's kernels do it. Host and device share this file.
#pragma once

#include <cmath>

#include "ops/cuda/elements.h"

namespace shardwright::fused {

/// Forward fills `total` and `picked`. Backward, which has `factors`, turns the outputs into their gradient.
struct LogitRows {
  /// Dense, with `words` in each row.
  void* outputs;
  int64_t rows, words;
  float scale, cap;
  /// These have one element for each row.
  const int64_t* target;
  float *total, *picked;
  const float *factors, *picks;

  SHARDWRIGHT_ON_BOTH float logitOf(float output) const {
    return cap == 0 ? output * scale : tanhf(output * scale) * cap;
  }

  /// What is taken from a row's logits so that their exponentials cannot overflow.
  SHARDWRIGHT_ON_BOTH static float levelFor(float greatest) {
    return fabsf(greatest) < INFINITY ? greatest : 0;
  }

  /// The two terms at the target nearly cancel, so they are added before they are rounded.
  SHARDWRIGHT_ON_BOTH float slopeOf(float output, float ofRow, float factor, float pick) const {
    const float logit = logitOf(output), slope = expf(logit - ofRow) * factor + pick;
    return cap == 0 ? slope : slope * (cap - logit * logit / cap);
  }
};

}  // namespace shardwright::fused
