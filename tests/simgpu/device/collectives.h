// Collectives between the processes of one run, through files in the shared folder. The calls of one
// communicator run in order, each only after its stream's earlier work, and a send ends only when it has been
// received. All functions need the machine's lock.
#pragma once

#include <nccl.h>

#include <atomic>

#include "tests/simgpu/device/machine.h"

namespace simgpu {

constexpr int kMaxRanks = 32;

enum class Kind : int {
  AllReduce,
  Reduce,
  ReduceScatter,
  Broadcast,
  AllGather,
  Gather,
  Scatter,
  AllToAll,
  Send,
  Recv,
  // Steps that NCCL takes on the host.
  Split,
  Join,
  ConnectTo,
  ConnectFrom,
};

/// What all ranks must agree on.
struct Signature {
  Kind kind;
  size_t count = 0;
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t op = ncclSum;
  /// The root, or the other end.
  int peer = 0;

  bool operator==(const Signature&) const = default;
  size_t bytes() const;
  std::string name() const;
  std::string describe() const;
};

struct Call : Signature {
  const void* input = nullptr;
  void* output = nullptr;
  /// What this rank multiplies its input by before a sum.
  double factor = 1;
  bool posted = false, done = false;
  uint64_t number = 0;
};

/// The part of a communicator that its ranks share. It starts as zeros.
struct Board {
  struct Rank {
    std::atomic<int> process, device;
    /// Ranks with different NCCL_HOSTIDs count as being on different machines.
    std::atomic<size_t> host;
    std::atomic<bool> left, sendsTo[kMaxRanks], receivesFrom[kMaxRanks];
    std::atomic<uint64_t> collectives, sent[kMaxRanks], received[kMaxRanks];
  } ranks[kMaxRanks];
  std::atomic<bool> failing, failed;
  char failure[2048];
};

struct Communicator {
  Communicator(std::string name, int size, int rank, int device);

  std::string name;
  int size, rank, device;
  Board& board;
  /// Its latest launch.
  Clock clock;
  int splits = 0;
  std::vector<double> factors;

  size_t inputBytes(const Signature& call) const;
  size_t outputBytes(const Signature& call) const;
};

/// Queues a group of calls as one piece of the stream's work.
void startCalls(Communicator& communicator, const std::vector<Call>& calls, Stream& stream);
/// Runs calls that belong to no stream, and waits for them.
void runOnHost(Lock& lock, Communicator& communicator, std::vector<Call> calls);
/// Drops the communicator's unfinished calls, and tells the other ranks that no more will come.
void leave(Communicator& communicator);

/// Folds one rank's part into `total`, rounding at each step as a ring does.
void reduceInto(void* total, const void* part, const Signature& call);
void multiply(void* values, size_t count, ncclDataType_t type, double factor);
void divide(void* values, size_t count, ncclDataType_t type, int divisor);
bool isInteger(ncclDataType_t type);

}  // namespace simgpu
