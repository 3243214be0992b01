// A recorded sequence of allocations on one device, and the reader that produces one.
#pragma once

#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include "allocator/ledger.h"

namespace shardwright::allocator {

constexpr size_t kMostDevices = 128;
constexpr size_t kMostStreams = 1024;
constexpr size_t kMostLiveBytes = size_t{4} << 40U;

struct Operation {
  enum class Kind : uint8_t {
    Allocate,
    Free,
    RecordStream,
    Mark,  // the program records an event
    Wait,  // a stream waits for a mark
    Done,  // the device has reached a mark
    Synchronize,
  };
  Kind kind;
  uint32_t id = 0;  // a block's slot, which is reused after its free, or a mark
  uint32_t stream = 0;
  uint32_t pool = 0;  // 0 is the default pool
  size_t bytes = 0;
};

struct Workload {
  std::vector<Operation> operations;
  size_t slots = 0;
  size_t marks = 0;
  size_t streams = 1;
  size_t allocations = 0;
  size_t peakLiveBytes = 0;
  int device = 0;
  // What a snapshot adds.
  std::optional<size_t> recordedPeakReserved;
  bool hasHistory = true;
};

// Numbers blocks and keeps a workload's totals.
class WorkloadBuilder {
 public:
  uint32_t allocate(size_t bytes, uint32_t stream, uint32_t pool = 0);
  void free(uint32_t slot);
  uint32_t mark(uint32_t stream);
  void add(Operation::Kind kind, uint32_t id = 0, uint32_t stream = 0);
  Workload& workload() { return workload_; }

 private:
  Workload workload_;
  std::vector<size_t> sizes_;
  std::vector<uint32_t> spareSlots_;
  size_t live_ = 0;
};

// Reads the text format of docs/reference/allocator.md: one workload per device that allocated anything.
// Throws a support::Error, which names the line if `numberLines`.
std::vector<Workload> readTrace(std::FILE* file, bool numberLines = true);

}  // namespace shardwright::allocator
