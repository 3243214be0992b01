#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "ops/cuda/kernels.h"

namespace shardwright::fused {
namespace {

constexpr int kThreads = 512, kWarp = 32, kPackBytes = 16;

template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth) Pack {
  T values[kWidth];
};

// Every thread of the block gets the result, which is combined in one order. Each `Combine` has shared
// memory of its own, so no barrier is needed between two calls.
template <class Combine>
__device__ float acrossBlock(float own, Combine combine) {
  __shared__ float ofWarps[kThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    own = combine(own, __shfl_xor_sync(~0U, own, distance));
  if (threadIdx.x % kWarp == 0) ofWarps[threadIdx.x / kWarp] = own;
  __syncthreads();
  own = ofWarps[0];
  for (int warp = 1; warp < kThreads / kWarp; ++warp) own = combine(own, ofWarps[warp]);
  return own;
}

// A block takes a row, and reads it the second time from the cache.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) totalLogits(const __grid_constant__ LogitRows work) {
  const T* row = static_cast<const T*>(work.outputs) + blockIdx.x * work.words;
  const auto forEachLogit = [&](auto f) {
#pragma unroll 4
    for (int64_t k = threadIdx.x; k < work.words / kWidth; k += kThreads) {
      const auto pack = reinterpret_cast<const Pack<T, kWidth>*>(row)[k];
      for (int i = 0; i < kWidth; ++i) f(work.logitOf(static_cast<float>(pack.values[i])));
    }
  };
  float greatest = -INFINITY, sum = 0;
  forEachLogit([&](float logit) { greatest = fmaxf(greatest, logit); });
  const float level =
      LogitRows::levelFor(acrossBlock(greatest, [](float a, float b) { return fmaxf(a, b); }));
  forEachLogit([&](float logit) { sum += expf(logit - level); });
  sum = acrossBlock(sum, [](float a, float b) { return a + b; });
  if (threadIdx.x != 0) return;
  const int64_t target = work.target[blockIdx.x];
  if (target >= work.words) __trap();
  work.total[blockIdx.x] = logf(sum) + level;
  work.picked[blockIdx.x] = target < 0 ? 0 : work.logitOf(static_cast<float>(row[target]));
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) slopeLogits(const __grid_constant__ LogitRows work) {
  auto* row = reinterpret_cast<Pack<T, kWidth>*>(static_cast<T*>(work.outputs) + blockIdx.x * work.words);
  const int64_t target = work.target[blockIdx.x];
  const float total = work.total[blockIdx.x], factor = work.factors[blockIdx.x],
              pick = work.picks[blockIdx.x];
  for (int64_t k = threadIdx.x; k < work.words / kWidth; k += kThreads) {
    Pack<T, kWidth> pack = row[k];
    for (int i = 0; i < kWidth; ++i)
      pack.values[i] = static_cast<T>(work.slopeOf(static_cast<float>(pack.values[i]), total, factor,
                                                   k * kWidth + i == target ? pick : 0));
    row[k] = pack;
  }
}

template <class T>
auto kernelFor(const LogitRows& work) {
  constexpr int kWidth = kPackBytes / sizeof(T);
  const bool packs = work.words % kWidth == 0 && reinterpret_cast<uintptr_t>(work.outputs) % kPackBytes == 0;
  if (work.factors == nullptr) return packs ? totalLogits<T, kWidth> : totalLogits<T, 1>;
  return packs ? slopeLogits<T, kWidth> : slopeLogits<T, 1>;
}

}  // namespace

cudaError_t launchKernel(const LogitRows& rows, Element element, cudaStream_t stream) {
  const auto kernel = element == Element::Float  ? kernelFor<float>(rows)
                      : element == Element::Half ? kernelFor<__half>(rows)
                                                 : kernelFor<__nv_bfloat16>(rows);
  kernel<<<static_cast<unsigned>(rows.rows), kThreads, 0, stream>>>(rows);
  return cudaGetLastError();
}

}  // namespace shardwright::fused
