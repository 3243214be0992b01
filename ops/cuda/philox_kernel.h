// The kernel's entry points, free of torch so that nvcc is quick. Both act on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "ops/random/philox_map.h"

namespace shardwright::philox {

enum class Element : uint8_t { Float, Half, BFloat16 };

/// False if the library has no code that this device and driver can run.
bool kernelLoads();
cudaError_t launchKernel(const Launch& launch, Element element, cudaStream_t stream);

}  // namespace shardwright::philox
