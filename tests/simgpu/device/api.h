// What the simulated device offers to the code that stands in for its kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>

namespace simgpu {

/// A call that a GPU would refuse, or that would hang or corrupt memory there.
struct Error : std::runtime_error {
  Error(cudaError_t code, const std::string& text) : std::runtime_error(text), code(code) {}
  cudaError_t code;
};

struct Access {
  const void* address;
  size_t bytes;
  bool writes;
};

/// Takes the next place in `stream` for a kernel, which the caller then plays on the host. Returns once the
/// collectives before that place have finished. Throws if one has failed, or if an access is a race.
void launch(cudaStream_t stream, const std::string& name, std::span<const Access> accesses);

/// Adds accesses, such as those to fresh results, to the stream's latest kernel.
void touch(cudaStream_t stream, const std::string& name, std::span<const Access> accesses);

/// Repeats a piece of captured work on the stream that its graph is launched on. Throws Error if that fails.
using Node = std::function<void(cudaStream_t)>;
bool isCapturing(cudaStream_t stream);
/// Does nothing unless the stream is being captured.
void addNode(cudaStream_t stream, Node node);

/// A device address cannot be dereferenced. This is where its bytes are; other addresses pass through.
void* hostAddress(const void* address);

inline char* pointerTo(uintptr_t number) {
  return reinterpret_cast<char*>(number);  // NOLINT(performance-no-int-to-ptr): CUDA passes addresses so
}

void count(const std::string& counter, size_t amount = 1);

/// Prints a fault and records it, so that the run fails even if the program swallows the exception.
void report(const std::string& fault);

/// Plays a kernel that is launched with <<<...>>>, if its mangled name contains `fragment`.
using HostKernel = void (*)(const std::string& name, void** arguments, cudaStream_t stream);
bool defineKernel(const char* fragment, HostKernel kernel);

}  // namespace simgpu
