#include "tests/allocator/simulated_cuda/machine.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>

namespace shardwright::allocator::simulated {

thread_local int selected = 0;
thread_local cudaError_t lastError = cudaSuccess;

// Neither is ever destroyed: tensors are freed until the process ends.
SimulatedDevice& gpu(int index) {
  static const std::array<SimulatedDevice*, kDevices> devices{
      new SimulatedDevice(kCapacity, 2 * kMiB, Address{1} << 44U),
      new SimulatedDevice(kCapacity, 2 * kMiB, Address{1} << 50U)};
  return *devices.at(index);
}

std::recursive_mutex& mutex() {
  static auto* mutex = new std::recursive_mutex;
  return *mutex;
}

int descriptorHolding(uint64_t value) {
  const int descriptor = memfd_create("handle", MFD_CLOEXEC);
  if (write(descriptor, &value, sizeof value) != sizeof value) throw DeviceError("no descriptor is left");
  return descriptor;
}

uint64_t valueIn(const void* descriptor) {
  uint64_t value = 0;
  if (pread(static_cast<int>(addressOf(descriptor)), &value, sizeof value, 0) != sizeof value) {
    throw DeviceError("not a handle");
  }
  return value;
}

}  // namespace shardwright::allocator::simulated
