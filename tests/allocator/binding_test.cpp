// The library as PyTorch calls it, over the simulated CUDA runtime.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <filesystem>
#include <thread>

#include "allocator/cuda/descriptors.h"
#include "allocator/shardwright_allocator.h"
#include "tests/allocator/simulated_cuda/start.h"

namespace shardwright::allocator {
namespace {

namespace api = c10::cuda::CUDACachingAllocator;
using simulated::addressOf;
using simulated::gpu;

// A process has one allocator, so SHARDWRIGHT_ALLOCATOR chooses the mode for the whole run.
class Binding : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    shardwright_install_allocator();
    simulated::startCuda();
  }
  void TearDown() override {
    api::emptyCache();
    for (int index = 0; index < simulated::kDevices; index++) {
      EXPECT_EQ(gpu(index).usage().reserved + gpu(index).usage().addressSpace, 0);
    }
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  }

  static bool caches() { return api::get()->name() == "shardwright"; }
  static c10::DataPtr allocate(size_t bytes, c10::DeviceIndex device = 0) {
    const c10::cuda::CUDAGuard guard(device);
    c10::DataPtr block = c10::GetAllocator(c10::kCUDA)->allocate(bytes);
    gpu(device).launch(0);
    return block;
  }
};

TEST_F(Binding, PointersAreAsPyTorchExpects) {
  const c10::DataPtr block = allocate(100, 1);
  EXPECT_EQ(block.get(), block.get_context());
  EXPECT_EQ(block.get_deleter(), api::get()->raw_deleter());
  EXPECT_EQ(block.device().index(), 1);
  EXPECT_EQ(allocate(0).get(), nullptr);
  api::recordStream(c10::DataPtr(simulated::pointerTo(512), block.device()), c10::cuda::getStreamFromPool());
  EXPECT_THROW(api::raw_delete(simulated::pointerTo(512)), c10::Error);
}

TEST_F(Binding, ALateOrMistakenInstallChangesNothing) {
  const auto* installed = api::get();
  EXPECT_EQ(shardwright_try_install_allocator("caching,stitch=false"), SHARDWRIGHT_TOO_LATE);
  EXPECT_EQ(shardwright_try_install_allocator("fast"), SHARDWRIGHT_BAD_OPTIONS);
  EXPECT_EQ(shardwright_try_install_allocator(nullptr), SHARDWRIGHT_INSTALLED);
  EXPECT_EQ(api::get(), installed);
}

TEST_F(Binding, EmptyCacheWaitsForTheOwnerWhicheverDeviceIsCurrent) {
  allocate(kGiB, 1).clear();
  const Work busy = gpu(1).queued(0);
  int unmapped = 0;
  gpu(1).beforeUnmap = [&](Extent, const Work& done) { unmapped += done.covers(busy) ? 1 : -1000; };
  api::emptyCache();
  gpu(1).beforeUnmap = nullptr;
  EXPECT_EQ(unmapped > 0, caches());
  EXPECT_TRUE(gpu(1).finished().covers(busy));
  EXPECT_EQ(c10::cuda::current_device(), 0);
}

TEST_F(Binding, AStreamOfAnotherDeviceCanBeRecorded) {
  for (const auto& stream : {c10::cuda::getDefaultCUDAStream(1), c10::cuda::getStreamFromPool(false, 1)}) {
    c10::DataPtr block = allocate(kGiB);
    api::recordStream(block, stream);
    gpu(1).launch(addressOf(stream.stream()));
    block.clear();
    EXPECT_TRUE(gpu(1).finished().covers(gpu(1).queued(addressOf(stream.stream()))));
  }
}

TEST_F(Binding, AnyThreadFreesAnyDevicesBlock) {
  std::array blocks{allocate(kMiB, 1), allocate(kMiB, 0), allocate(kGiB, 1)};
  std::thread([&] { blocks = {}; }).join();
  for (const c10::DeviceIndex device : {0, 1})
    EXPECT_EQ(api::getDeviceStats(device).allocation[0].current, 0);
}

TEST_F(Binding, APeerGetsAccessToMappedPages) {
  const c10::DataPtr block = allocate(kGiB, 1);
  api::enablePeerAccess(0, 1);
  EXPECT_EQ(gpu(1).peers().contains(0), caches());
  EXPECT_FALSE(gpu(1).resolve({addressOf(block.get()), kGiB}).empty());
}

TEST_F(Binding, EachFailingCallBecomesAnErrorThatLeavesNothingBehind) {
  int errors = 0;
  for (int victim = 0, calls = 0; victim <= calls; victim++) {
    calls = 0;
    gpu(0).beforeCall = [&](std::string_view) {
      if (calls++ == victim) throw DeviceError("");
    };
    try {
      api::recordStream(allocate(50 * kMiB), c10::cuda::getDefaultCUDAStream(1));
      api::emptyCache();
    } catch (const c10::Error&) {
      errors++;
    }
    gpu(0).beforeCall = nullptr;
    TearDown();
  }
  EXPECT_GT(errors, 2);
}

TEST_F(Binding, OutOfMemoryCallsTheObserversFirst) {
  static size_t observed = 0;
  api::attachOutOfMemoryObserver([](int64_t, size_t bytes, size_t, size_t) {
    observed = bytes;
    api::snapshot();
  });
  EXPECT_THROW(allocate(81 * kGiB), c10::OutOfMemoryError);
  EXPECT_EQ(observed, 81 * kGiB);
}

size_t openDescriptors() {
  return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
}

TEST_F(Binding, ThousandsOfImportsTakeOnlyTheAddressesTheyNeed) {
  constexpr size_t kImports = 3000;
  const size_t descriptors = openDescriptors();
  std::vector<c10::DataPtr> blocks(kImports);
  for (c10::DataPtr& block : blocks) block = allocate(20 * kMiB);
  const size_t addresses = gpu(0).usage().addressSpace;
  std::set<std::shared_ptr<void>> imports;
  for (const c10::DataPtr& block : blocks) {
    const api::ShareableHandle shared = api::shareIpcHandle(block.get());
    const Address base = addressOf(imports.insert(api::getIpcDevPtr(shared.handle)).first->get());
    if (!caches()) continue;
    const auto lastByte = [](Address begin) {
      return gpu(0).resolve({begin + 20 * kMiB - 1, 1}).at(0).begin;
    };
    ASSERT_EQ(lastByte(base + shared.offset), lastByte(addressOf(block.get())));
  }
  EXPECT_GT(imports.size(), 2000);
  EXPECT_LE(gpu(0).usage().addressSpace - addresses, kImports * 60 * kMiB);
  EXPECT_LE(openDescriptors(), descriptors + 4);
}

TEST_F(Binding, ADamagedOrOutdatedHandleIsRefused) {
  std::string handle = api::shareIpcHandle(allocate(kMiB).get()).handle;
  EXPECT_THROW(api::getIpcDevPtr(handle.substr(0, 20)), c10::Error);
  api::emptyCache();
  if (caches()) {
    EXPECT_THROW(api::getIpcDevPtr(handle), c10::Error);
  }
  handle[2]++;
  EXPECT_THROW(api::getIpcDevPtr(handle), c10::Error);
}

TEST(Descriptors, PassToAnotherProcessUntilTheyAreWithdrawn) {
  const Ticket ticket = offerDescriptor([] { return Descriptor(simulated::descriptorHolding(42)); });
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    _exit(static_cast<int>(simulated::valueIn(simulated::pointerTo(fetchDescriptor(ticket).get()))));
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(WEXITSTATUS(status), 42);
  withdrawDescriptor(ticket);
  EXPECT_THROW(fetchDescriptor(ticket), DeviceError);
  EXPECT_THROW(fetchDescriptor({ticket.process + 1, ticket.offer}), DeviceError);
}

}  // namespace
}  // namespace shardwright::allocator
