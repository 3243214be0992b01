// allocator_benchmark CAPACITY PASSES < TRACE
//
// Plays a trace through PyTorch's allocator interface on the simulated runtime, and prints JSON. The runtime
// counts memory and calls over a first pass on an empty device; the further passes are timed.
#include <c10/cuda/CUDACachingAllocator.h>

#include <ctime>
#include <iostream>

#include "allocator/replay/replay.h"
#include "allocator/shardwright_allocator.h"
#include "tests/allocator/simulated_cuda/start.h"

namespace shardwright::allocator {
namespace {

namespace api = c10::cuda::CUDACachingAllocator;

// Returns the CPU time of one allocation and its free, this loop included, in nanoseconds.
double play(const Workload& workload, const std::vector<c10::cuda::CUDAStream>& streams) {
  using Kind = Operation::Kind;
  SimulatedDevice& device = simulated::gpu(0);
  std::vector<c10::DataPtr> blocks(workload.slots);
  std::vector<Work> marks(workload.marks);
  std::vector<Stream> handles(streams.size());
  std::ranges::transform(streams, handles.begin(),
                         [](const auto& s) { return simulated::addressOf(s.stream()); });
  std::optional<uint32_t> current;
  const std::clock_t start = std::clock();
  for (const Operation& operation : workload.operations) {
    const auto& [kind, id, stream, pool, bytes] = operation;
    if (kind == Kind::Allocate) {
      if (std::exchange(current, stream) != stream) c10::cuda::setCurrentCUDAStream(streams[stream]);
      blocks[id] = api::get()->allocate(bytes);
    } else if (kind == Kind::Free) {
      blocks[id].clear();
    } else if (kind == Kind::RecordStream) {
      api::recordStream(blocks[id], streams[stream]);
    }
    advance(device, operation, handles[stream], marks);
  }
  blocks.clear();
  device.finishAll();
  return 1e9 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC /
         static_cast<double>(workload.allocations);
}

void run(size_t capacity, int passes) {
  const Workload workload = readTrace(stdin).front();
  simulated::gpu(0).setCapacity(capacity);
  if (std::getenv("SHARDWRIGHT_ALLOCATOR")) shardwright_install_allocator();
  simulated::startCuda();
  std::vector streams{c10::cuda::getDefaultCUDAStream(0)};
  while (streams.size() < workload.streams) streams.push_back(c10::cuda::getStreamFromPool(false, 0));

  play(workload, streams);
  const SimulatedDevice::Usage usage = simulated::gpu(0).usage();
  double best = 0;
  for (int pass = 0; pass < passes; pass++) {
    const double time = play(workload, streams);
    best = pass == 0 ? time : std::min(best, time);
  }
  std::cout << R"({"live": )" << workload.peakLiveBytes << R"(, "reserved": )" << usage.peakReserved
            << R"(, "calls": )" << usage.driverCalls << R"(, "syncs": )" << usage.hostSyncs
            << R"(, "nanoseconds": )" << best << "}\n";
}

}  // namespace
}  // namespace shardwright::allocator

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: allocator_benchmark CAPACITY PASSES < TRACE");
  shardwright::allocator::run(std::stoull(argv[1]), std::stoi(argv[2]));
  return 0;
} catch (const c10::OutOfMemoryError&) {
  std::puts("null");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
