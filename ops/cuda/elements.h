// What the host's code and the kernels share. It includes neither torch nor CUDA.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SHARDWRIGHT_ON_BOTH __host__ __device__ __forceinline__
#else
#define SHARDWRIGHT_ON_BOTH inline
#endif

namespace shardwright {

enum class Element : uint8_t { Float, Half, BFloat16 };

}  // namespace shardwright
