// The engine for CUDA: the Philox kernel on PyTorch's current stream.
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <map>

#include "ops/cuda/philox_kernel.h"
#include "ops/random/philox.h"

namespace shardwright::philox {
namespace {

// PyTorch fills each multiprocessor with as many blocks of 256 threads as it holds.
uint32_t residentThreads(int device) {
  constexpr int kTorchBlock = 256;
  int processors = 0, each = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&each, cudaDevAttrMaxThreadsPerMultiProcessor, device));
  return processors * (each / kTorchBlock) * kTorchBlock;
}

class CudaEngine final : public Engine {
 public:
  uint32_t threads(at::Device device) override {
    const c10::cuda::CUDAGuard guard(device);
    // A CUDA graph would replay the offset that it captured.
    if (c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) return 0;
    thread_local std::map<c10::DeviceIndex, uint32_t> known;
    const c10::DeviceIndex index = guard.current_device().index();
    if (!known.contains(index)) known[index] = kernelLoads() ? residentThreads(index) : 0;
    return known[index];
  }

  void run(const Launch& launch, at::ScalarType dtype, at::Device device) override {
    const c10::cuda::CUDAGuard guard(device);
    const Element element = dtype == at::kFloat  ? Element::Float
                            : dtype == at::kHalf ? Element::Half
                                                 : Element::BFloat16;
    C10_CUDA_CHECK(launchKernel(launch, element, c10::cuda::getCurrentCUDAStream()));
  }
};

const bool cudaInstalled = (setEngine(at::kCUDA, new CudaEngine), true);

}  // namespace
}  // namespace shardwright::philox
