#include "allocator/replay/workload.h"

#include "support/text.h"

namespace shardwright::allocator {

using Kind = Operation::Kind;

uint32_t WorkloadBuilder::allocate(size_t bytes, uint32_t stream, uint32_t pool) {
  if (bytes > kMostLiveBytes - live_) {
    support::fail("more than ", support::formatBytes(kMostLiveBytes),
                  " are live at once, which is the limit of a replay");
  }
  if (spareSlots_.empty()) {
    spareSlots_.push_back(static_cast<uint32_t>(workload_.slots++));
    sizes_.push_back(0);
  }
  const uint32_t slot = spareSlots_.back();
  spareSlots_.pop_back();
  add(Kind::Allocate, slot, stream);
  workload_.operations.back().pool = pool;
  workload_.operations.back().bytes = sizes_[slot] = bytes;
  workload_.allocations++;
  live_ += bytes;
  workload_.peakLiveBytes = std::max(workload_.peakLiveBytes, live_);
  return slot;
}

void WorkloadBuilder::free(uint32_t slot) {
  add(Kind::Free, slot);
  live_ -= sizes_[slot];
  spareSlots_.push_back(slot);
}

uint32_t WorkloadBuilder::mark(uint32_t stream) {
  const auto id = static_cast<uint32_t>(workload_.marks++);
  add(Kind::Mark, id, stream);
  return id;
}

void WorkloadBuilder::add(Kind kind, uint32_t id, uint32_t stream) {
  if (stream >= kMostStreams) {
    support::fail("more than ", kMostStreams, " streams, which is the limit of a replay");
  }
  workload_.streams = std::max<size_t>(workload_.streams, stream + 1);
  workload_.operations.push_back({kind, id, stream});
}

}  // namespace shardwright::allocator
