// Private pools, graph captures, and async mode.
#include <gtest/gtest.h>

#include "tests/allocator/rig.h"

namespace shardwright::allocator {
namespace {

constexpr PoolId kPool{1, 0};

TEST(Graphs, TheirAddressesStayMappedAndPrivateUntilThePoolIsReleased) {
  Rig rig;
  Address scratch = 0;
  rig.capture(kPool, 1, [&] { rig.free(scratch = rig.allocate(kGiB, 1)); });
  rig.allocator.emptyCache();
  EXPECT_NE(rig.allocate(kGiB, 1), scratch);
  EXPECT_THROW(rig.allocate(79 * kGiB), OutOfMemory);
  EXPECT_FALSE(rig.device.resolve({scratch, kGiB}).empty());
  EXPECT_EQ(rig.allocator.stats().privatePools.at(kPool).large.current, kGiB);
  rig.allocator.releasePool(kPool);
  EXPECT_EQ(rig.leaked(), 0);
  EXPECT_EQ(rig.allocator.stats().privatePools.at(kPool).all.current, 0);
}

TEST(Graphs, TwoCapturesShareAPool) {
  Rig rig;
  for (int graph = 0; graph < 2; graph++) rig.capture(kPool, 1, [&] { rig.free(rig.allocate(kGiB, 1)); });
  EXPECT_EQ(rig.usage().reserved, kGiB);
  EXPECT_EQ(rig.allocator.poolUsers(kPool), 2);
}

TEST(Graphs, ABlockRecordedInACaptureIsWithheldUntilItEnds) {
  Rig rig;
  rig.capture(kPool, 1, [&] {
    rig.waitFor(2, 1);
    const Address recorded = rig.leavePending(kGiB, 2, 1);
    EXPECT_NE(rig.allocate(kGiB, 1), recorded);
    rig.waitFor(1, 2);
  });
  rig.device.finishAll();
  EXPECT_EQ(rig.allocator.stats().pending(), 0);
}

TEST(Graphs, NothingSynchronizesDuringACapture) {
  Rig rig("caching", kGiB);
  rig.free(rig.allocate(kGiB));
  rig.capture(kPool, 1, [&] {
    rig.allocator.emptyCache();
    EXPECT_MENTIONS(errorOf<OutOfMemory>([&] { rig.allocate(kGiB, 1); }), "empty_cache() before it");
  });
}

TEST(Pools, OneMayLendItsCacheWhenMemoryRunsOut) {
  Rig rig("caching", kGiB);
  rig.route(kPool);
  rig.free(rig.allocate(kGiB));
  rig.allocator.endRouting(kPool);
  EXPECT_THROW(rig.allocate(kGiB), OutOfMemory);
  rig.allocator.setLendsOnOom(kPool, true);
  EXPECT_NO_THROW(rig.allocate(kGiB));
}

TEST(Pools, OneThatDoesNotSplitGivesEachBlockASegment) {
  Rig rig;
  rig.route(kPool);
  rig.allocator.setNoSplit(kPool);
  rig.allocate(4 * kMiB);
  rig.allocate(4 * kMiB);
  EXPECT_EQ(rig.allocator.snapshot(kPool).size(), 2);
}

TEST(Pools, MisuseIsRefused) {
  Rig rig;
  EXPECT_MENTIONS(errorOf<std::invalid_argument>([&] { rig.allocator.releasePool(kPool); }),
                  "does not exist");
  EXPECT_THROW(rig.allocator.endRouting(kPool), std::invalid_argument);
  EXPECT_THROW(rig.allocator.retainPool(kDefaultPool), std::invalid_argument);
}

TEST(Pools, ABlockCanBePlacedAtItsFormerAddress) {
  Rig rig;
  rig.route(kPool);
  rig.free(rig.allocate(64 * kMiB));
  const Address address = rig.allocator.snapshot(kPool).at(0).extent.begin + 8 * kMiB;
  EXPECT_EQ(rig.allocator.allocateAt(address, 4 * kMiB, {}).address, address);
  EXPECT_THROW(rig.allocator.allocateAt(address, 4 * kMiB, {}), std::invalid_argument);
  rig.allocator.verify();
}

TEST(Async, AFreeWaitsOnAStreamOfItsOwn) {
  Rig rig("async");
  rig.leavePending(kGiB, 1);
  EXPECT_FALSE(rig.device.queued(0).covers(rig.device.queued(1)));
  EXPECT_EQ(rig.allocator.stats().pending(), kGiB);
}

TEST(Async, TheThrottleBoundsPendingFrees) {
  Rig rig("async,throttle=0.25", 16 * kGiB);
  for (int i = 0; i < 100; i++) rig.leavePending(kGiB, 1);
  EXPECT_EQ(rig.usage().peakReserved, 4 * kGiB);
  EXPECT_EQ(rig.usage().hostSyncs, 0);
}

TEST(Async, ACaptureCountsWhatItLeavesUnfreed) {
  Rig rig("async,auto_free_on_launch=false");
  const uint64_t tidy = rig.capture(kPool, 1, [&] { rig.free(rig.allocate(kMiB, 1)); });
  const uint64_t untidy = rig.capture({2, 0}, 1, [&] { rig.allocate(kMiB, 1); });
  EXPECT_EQ(rig.allocator.unfreedIn(tidy), 0);
  EXPECT_EQ(rig.allocator.unfreedIn(untidy), 1);
}

TEST(Async, AFreeInACaptureJoinsTheRecordedStreams) {
  Rig rig("async");
  rig.capture(kPool, 1, [&] {
    rig.waitFor(2, 1);
    rig.leavePending(kMiB, 2, 1);
    EXPECT_TRUE(rig.device.queued(1).covers(rig.device.queued(2)));
  });
}

TEST(Async, ABlockFromBeforeACaptureIsFreedAfterIt) {
  Rig rig("async");
  const Address input = rig.allocate(kMiB, 1);
  rig.capture(kPool, 1, [&] {
    rig.free(input);
    EXPECT_EQ(rig.allocator.stats().pending(), kMiB);
  });
  EXPECT_EQ(rig.allocator.stats().pending(), 0);
}

TEST(Async, AGraphsOutputIsFreedWithTheGraphLaunchedOrNot) {
  for (const bool launched : {false, true}) {
    Rig rig("async");
    Address output = 0;
    rig.capture(kPool, 1, [&] { output = rig.allocate(kMiB, 1); });
    if (launched) rig.device.launchGraphs();
    rig.free(output);
    EXPECT_EQ(rig.leaked(), 2 * kMiB);  // reserved, and pending
    rig.allocator.releasePool(kPool);
    EXPECT_EQ(rig.leaked(), 0);
  }
}

}  // namespace
}  // namespace shardwright::allocator
