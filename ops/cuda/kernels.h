// The kernels' entry points, free of torch so that nvcc is quick. All act on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "ops/fused/logit_rows.h"
#include "ops/random/philox_map.h"

namespace shardwright {

cudaError_t loadKernels();

namespace philox {
cudaError_t launchKernel(const Launch& launch, Element element, cudaStream_t stream);
}

namespace fused {
cudaError_t launchKernel(const LogitRows& rows, Element element, cudaStream_t stream);
}

}  // namespace shardwright
