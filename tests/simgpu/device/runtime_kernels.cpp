// The CUDA runtime's launches. Machine code is never looked at: a kernel is known by its host stub's address.
#include <unordered_map>
#include <utility>

#include "tests/simgpu/device/runtime.h"

namespace simgpu::runtime {
namespace {

struct Configuration {
  dim3 grid, block;
  size_t sharedBytes;
  cudaStream_t stream;
};
thread_local Configuration configuration;
thread_local bool skipsKernels = false;

struct Kernels {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> names;
  std::map<std::string, HostKernel> played;
};

Kernels& kernels() {
  static auto* const all = new Kernels;
  return *all;
}

cudaError_t play(const void* function, void** arguments, cudaStream_t stream) {
  if (skipsKernels) return cudaSuccess;
  return guarded([&] {
    Lock lock(kernels().mutex);
    const std::string name =
        kernels().names.contains(function) ? kernels().names[function] : "without a name";
    lock.unlock();
    for (const auto& [fragment, kernel] : kernels().played)
      if (name.find(fragment) != std::string::npos) return kernel(name, arguments, stream);
    fail(cudaErrorNotSupported, text("the kernel ", name.substr(0, 200), " is not simulated"));
  });
}

// torch.cuda._sleep, with which tests hold a stream back.
const bool sleeps = defineKernel(
    "spin_kernel", [](const std::string&, void**, cudaStream_t stream) { launch(stream, "sleep", {}); });

}  // namespace

extern "C" {

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc emits calls to these names.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}

void __cudaRegisterFunction(void**, const char* stub, char*, const char* name, int, uint3*, uint3*, dim3*,
                            dim3*, int*) {
  const Lock lock(kernels().mutex);
  kernels().names[stub] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t sharedBytes, cudaStream_t stream) {
  configuration = {grid, block, sharedBytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* sharedBytes, cudaStream_t* stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *sharedBytes = configuration.sharedBytes;
  return answer(stream, configuration.stream);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return answer(kernel, stub); }

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0 || block.x * block.y * block.z - 1 >= 1024)
    return refuse(cudaErrorInvalidConfiguration, "invalid configuration argument");
  return play(kernel, arguments, stream);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t sharedBytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, sharedBytes, stream);
}

// NOLINTEND(bugprone-reserved-identifier)

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return play(kernel, arguments, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {.maxThreadsPerBlock = 1024};
  attributes->ptxVersion = attributes->binaryVersion = static_cast<int>(setting("SIMGPU_CAPABILITY", 80));
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return answer(blocks, 1);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                   unsigned) {
  return answer(blocks, 1);
}

/// While this is on, the calling thread's launches do nothing, so that the host code around them can run.
bool simgpuSkipKernels(bool skips) { return std::exchange(skipsKernels, skips); }

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

}  // extern "C"
}  // namespace simgpu::runtime

bool simgpu::defineKernel(const char* fragment, HostKernel kernel) {
  return runtime::kernels().played.emplace(fragment, kernel).second;
}
