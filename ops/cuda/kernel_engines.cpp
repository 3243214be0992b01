// The engines that launch our own kernels, on PyTorch's current stream.
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <map>

#include "ops/cuda/kernels.h"
#include "ops/fused/logit_engine.h"
#include "ops/random/philox.h"

namespace shardwright {
namespace {

Element elementOf(at::ScalarType dtype) {
  return dtype == at::kFloat ? Element::Float : dtype == at::kHalf ? Element::Half : Element::BFloat16;
}

// False if the library has no code that this device and driver can run. A lack of memory may pass, and may
// strike one rank alone, so it raises.
bool kernelsLoad() {
  const cudaError_t status = loadKernels();
  if (status == cudaErrorMemoryAllocation) C10_CUDA_CHECK(status);
  if (status != cudaSuccess) cudaGetLastError();  // or PyTorch's next launch would report it
  return status == cudaSuccess;
}

// PyTorch fills each multiprocessor with as many blocks of 256 threads as it holds.
uint32_t residentThreads(int device) {
  constexpr int kTorchBlock = 256;
  int processors = 0, each = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&each, cudaDevAttrMaxThreadsPerMultiProcessor, device));
  return processors * (each / kTorchBlock) * kTorchBlock;
}

class CudaDraws final : public philox::Engine {
 public:
  uint32_t threads(at::Device device) override {
    const c10::cuda::CUDAGuard guard(device);
    // A CUDA graph would replay the offset that it captured.
    if (c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) return 0;
    thread_local std::map<c10::DeviceIndex, uint32_t> known;
    const c10::DeviceIndex index = guard.current_device().index();
    if (!known.contains(index)) known[index] = kernelsLoad() ? residentThreads(index) : 0;
    return known[index];
  }

  void run(const philox::Launch& launch, at::ScalarType dtype, at::Device device) override {
    const c10::cuda::CUDAGuard guard(device);
    C10_CUDA_CHECK(launchKernel(launch, elementOf(dtype), c10::cuda::getCurrentCUDAStream()));
  }
};

class CudaLogits final : public fused::LogitEngine {
 public:
  bool runsOn(at::Device device) override {
    if (!device.is_cuda()) return false;
    thread_local std::map<c10::DeviceIndex, bool> known;
    const auto [entry, isNew] = known.try_emplace(device.index());
    if (isNew) {
      const c10::cuda::CUDAGuard guard(device);
      int generation = 0;
      C10_CUDA_CHECK(cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device.index()));
      entry->second = generation >= 8 && kernelsLoad();
    }
    return entry->second;
  }

  void run(const fused::LogitRows& rows, at::ScalarType dtype, at::Device device) override {
    const c10::cuda::CUDAGuard guard(device);
    C10_CUDA_CHECK(launchKernel(rows, elementOf(dtype), c10::cuda::getCurrentCUDAStream()));
  }
};

const bool kernelsInstalled =
    (philox::setEngine(at::kCUDA, new CudaDraws), fused::LogitEngine::installed = new CudaLogits, true);

}  // namespace
}  // namespace shardwright
