// Recorded allocations: reading them, and playing them through the caching policy on a simulated device.
#pragma once

#include <cstdio>
#include <string>

#include "allocator/options.h"
#include "allocator/simulated_device.h"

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

// Reads the text format of docs/reference/allocator.md: one workload per device that allocated anything.
// Throws a support::Error, which names the line if `numberLines`.
std::vector<Workload> readTrace(std::FILE* file, bool numberLines = true);

struct Outcome {
  SimulatedDevice::Usage usage;
  std::optional<std::string> outOfMemory;  // the error's text, if the workload did not finish
};

// The device's part of an operation, which follows the allocator's. `stream` is the operation's, on `device`.
void advance(SimulatedDevice& device, const Operation& operation, Stream stream, std::vector<Work>& marks);

Outcome replay(const Workload& workload, const Options& options, size_t capacity);

// A capacity at which memory is plentiful.
size_t ampleCapacity(const Workload& workload);

// The first capacity at which the workload finishes, trying its peak of live bytes plus 0.25%, 0.5%, ...
// in steps that widen past 2%. Empty if none up to ampleCapacity() is enough.
std::optional<size_t> leastCapacity(const Workload& workload, const Options& options);

}  // namespace shardwright::allocator
