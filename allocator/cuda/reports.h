// The policy's statistics, snapshots and events in PyTorch's types.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/headeronly/version.h>

#include "allocator/ledger.h"

#define SW_TORCH_SINCE(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace shardwright::allocator {

namespace torch_api = c10::cuda::CUDACachingAllocator;
using Annotation = c10::CachingDeviceAllocator::AnnotationEntry;
using torch_api::RecordContext;
using torch_api::TraceEntry;

inline std::shared_ptr<c10::GatheredContext> stackOf(const Context& context) {
  return std::static_pointer_cast<c10::GatheredContext>(context);
}

torch_api::DeviceStats toTorch(const Stats& stats);
torch_api::SegmentInfo toTorch(const SegmentView& segment, c10::DeviceIndex device);
TraceEntry::Action toTorch(Action action);
torch_api::AllocatorConfigInfo describeConfig(bool growingRanges);

}  // namespace shardwright::allocator
