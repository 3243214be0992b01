// Devices, streams and the order of their work. Kernels run at once on the calling thread; only collectives
// stay pending. What a GPU could have reordered is tracked with vector clocks.
#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <sstream>
#include <vector>

#include "tests/simgpu/device/api.h"

namespace simgpu {

using Lock = std::unique_lock<std::mutex>;

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

extern thread_local int currentDevice;

int64_t setting(const char* variable, int64_t otherwise);
/// Shared by all processes of one run.
std::string sharedFolder();
/// The physical number of each device that CUDA_VISIBLE_DEVICES leaves.
const std::vector<int>& visibleDevices();

/// One piece of work: the `tick`th of the stream that has this lane.
struct Moment {
  size_t lane = 0;
  uint64_t tick = 0;
};

/// All the work that is certain to have finished at some point.
class Clock {
 public:
  bool covers(Moment moment) const { return moment.tick <= at(moment.lane); }
  bool covers(const Clock& other) const;
  void join(const Clock& other);
  Moment advance(size_t lane);

 private:
  uint64_t at(size_t lane) const { return lane < ticks_.size() ? ticks_[lane] : 0; }
  std::vector<uint64_t> ticks_;
};

struct Capture;

struct Stream {
  int device = 0, priority = 0;
  bool isDefault = false;
  int lane = -1;  ///< Given at first use, since PyTorch makes many streams that it never uses.
  Clock clock;
  Moment latest;
  Capture* capture = nullptr;

  /// Leaves the node alone unless the stream is being captured.
  void addNode(Node&& node) const;
};

struct Machine {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<int, Stream> defaultStreams;
  std::vector<Stream*> lanes;
  /// What the host has waited for.
  Clock host;
  /// Collectives that have not finished.
  std::list<Moment> pending;
  /// What the blocked threads of this process are waiting for.
  std::list<const Clock*> awaited;
  /// A collective's failure, for the next kernel or wait to raise.
  std::string failure;
  std::map<std::string, int64_t> counters;

  /// The default stream's handle means that of `device`.
  Stream& stream(cudaStream_t handle, int device = currentDevice);
  std::string nameOf(size_t lane) const;
  Moment enqueue(Stream& stream);
  bool finished(const Clock& clock) const;
  /// Takes a copy, which it returns, since other threads move the original on meanwhile.
  Clock waitFor(Lock& lock, Clock clock);
  /// Waits, and lets the host know that it has.
  void synchronize(Lock& lock, const Clock& clock);
  Clock everythingOn(int device) const;
  void launch(Lock& lock, Stream& stream, const std::string& name, std::span<const Access> accesses);
  void touch(const Stream& stream, const std::string& name, std::span<const Access> accesses);
  void count(const std::string& counter, size_t amount = 1);
  /// Notes that this process has a context on the device, which takes memory there.
  void useContext(int device) { counters[text("context.", device)] = 1; }
};

Machine& machine();

/// Zero is success in the runtime, the driver, NVML and NCCL alike.
struct Success {
  template <class Status>
  operator Status() const {
    return Status{};
  }
};

template <class Out, class Value>
Success answer(Out* out, Value value) {
  if (out != nullptr) *out = static_cast<Out>(value);
  return {};
}

/// Runs a call under the machine's lock. `refusal` turns an Error into a status of the caller's interface.
template <auto refusal, class Action>
std::invoke_result_t<decltype(refusal), Error> lockedOr(const Action& action) {
  try {
    Lock lock(machine().mutex);
    action(lock);
    return Success{};
  } catch (const Error& error) {
    return refusal(error);
  }
}

/// Reports a fault and throws it.
[[noreturn]] void fail(cudaError_t code, const std::string& fault);

/// Has the thread that runs collectives look at `awaited` again.
void wakeCollectives();

}  // namespace simgpu
