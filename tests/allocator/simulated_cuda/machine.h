// The replay's simulated device behind the calls that an allocator makes of CUDA, for C++ programs that link
// it: they can fail any call, or count them. Addresses cannot be read; programs that compute use
// tests/simgpu. A call that the real driver is documented to refuse aborts the process.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "allocator/simulated_device.h"

namespace shardwright::allocator::simulated {

constexpr int kDevices = 2;
constexpr size_t kCapacity = 80 * kGiB;

SimulatedDevice& gpu(int index);

// The rest serves the runtime and the driver.
extern thread_local int selected;
extern thread_local cudaError_t lastError;
std::recursive_mutex& mutex();

inline void* pointerTo(Address address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}
inline Address addressOf(const void* pointer) { return reinterpret_cast<Address>(pointer); }

// Runs `action` on the selected device. It may return a status; a DeviceError becomes `failure`.
template <typename Status, typename Action>
Status call(Status failure, const Action& action) {
  const std::lock_guard lock(mutex());
  try {
    if constexpr (std::is_void_v<decltype(action(gpu(selected)))>) {
      action(gpu(selected));
      return {};
    } else {
      return action(gpu(selected));
    }
  } catch (const DeviceError&) {
    return failure;
  } catch (const std::logic_error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    std::abort();
  }
}

// Handles travel as the contents of a file in memory.
int descriptorHolding(uint64_t value);
uint64_t valueIn(const void* descriptor);

}  // namespace shardwright::allocator::simulated
