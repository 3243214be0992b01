#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "ops/cuda/kernels.h"

namespace shardwright::philox {
namespace {

constexpr uint32_t kThreadsPerBlock = 256;

template <class T>
__global__ void drawItems(const __grid_constant__ Launch launch, uint32_t items) {
  const uint32_t index = blockIdx.x * kThreadsPerBlock + threadIdx.x;
  if (index < items) drawItem<T>(launch, index);
}

}  // namespace

cudaError_t launchKernel(const Launch& launch, Element element, cudaStream_t stream) {
  const auto kernel = element == Element::Float  ? drawItems<float>
                      : element == Element::Half ? drawItems<__half>
                                                 : drawItems<__nv_bfloat16>;
  const uint32_t items = itemsOf(launch.block);
  kernel<<<(items + kThreadsPerBlock - 1) / kThreadsPerBlock, kThreadsPerBlock, 0, stream>>>(launch, items);
  return cudaGetLastError();
}

}  // namespace shardwright::philox

// All kernels are built for the same devices, so one stands for them.
cudaError_t shardwright::loadKernels() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, philox::drawItems<float>);
}
