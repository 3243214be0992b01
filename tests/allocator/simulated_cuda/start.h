// The steps of libtorch_cuda's start-up that the allocators need, for programs that link only c10_cuda.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include "tests/allocator/simulated_cuda/machine.h"

namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}
namespace c10::cuda::detail {
[[gnu::weak]] void init_p2p_access_cache(int64_t);  // not in every release
}

namespace shardwright::allocator::simulated {

inline void startCuda() {
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  c10::cuda::CUDACachingAllocator::init(kDevices);
  if (c10::cuda::detail::init_p2p_access_cache) c10::cuda::detail::init_p2p_access_cache(kDevices);
}

}  // namespace shardwright::allocator::simulated
