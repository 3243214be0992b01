// The kernels' entry points, free of torch so that nvcc is quick. All act on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "ops/fused/logit_rows.h"
#include "ops/random/philox_map.h"

namespace shardwright {

/// False if the library has no code that this device and driver can run.
bool kernelsLoad();

namespace philox {
cudaError_t launchKernel(const Launch& launch, Element element, cudaStream_t stream);
}

namespace fused {
cudaError_t launchKernel(const LogitRows& rows, Element element, cudaStream_t stream);
}

}  // namespace shardwright
