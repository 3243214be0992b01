// The seam between the allocation policy and one device's driver.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>

namespace shardwright::allocator {

using Address = std::uintptr_t;
using Stream = std::uintptr_t;
using Event = std::uintptr_t;
using PageHandle = std::uint64_t;

constexpr size_t kMiB = size_t{1} << 20U;
constexpr size_t kGiB = size_t{1} << 30U;

constexpr size_t roundUp(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

struct Extent {
  Address begin = 0;
  size_t size = 0;
  Address end() const { return begin + size; }
};

struct MemoryInfo {
  size_t free = 0;
  size_t total = 0;
};

// A driver call failed for a reason other than a lack of memory. The call had no effect.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Memory that is taken and returned in whole segments: the driver's plain allocator, or a user's own.
class SegmentSource {
 public:
  virtual ~SegmentSource() = default;
  virtual Address allocateSegment(size_t bytes) = 0;  // 0 when memory is exhausted
  virtual void freeSegment(Address segment) = 0;
};

// Any call may throw DeviceError. Calls act on this device, whichever one the thread has selected.
class Device : public SegmentSource {
 public:
  virtual MemoryInfo memory() = 0;

  // Virtual memory. Addresses and sizes are whole granules; a granule of 0 means there is no support.
  virtual size_t granule() = 0;
  virtual Address reserve(size_t bytes) = 0;  // 0 when the address space is exhausted
  virtual void unreserve(Extent range) = 0;
  virtual std::optional<PageHandle> createPage(size_t bytes) = 0;  // empty when memory is exhausted
  virtual void releasePage(PageHandle page) = 0;
  virtual void map(Extent at, PageHandle page) = 0;  // the whole page, which may be mapped elsewhere too
  virtual void grantAccess(Extent mapped) = 0;       // to this device and its peers
  virtual void unmap(Extent mapped) = 0;             // does not wait for queued work
  virtual void addPeer(int peer) = 0;

  // Ordering.
  virtual Stream createStream() = 0;
  virtual Event createEvent() = 0;
  virtual void record(Event event, Stream stream) = 0;
  virtual bool reached(Event event) = 0;
  virtual void wait(Stream stream, Event event) = 0;  // on the device; the host goes on
  virtual void synchronize() = 0;                     // the host waits for every stream
  virtual bool capturing(Stream stream) = 0;

  // The driver's stream-ordered pool. On a capturing stream these calls become nodes of the graph.
  virtual Address allocateAsync(size_t bytes, Stream stream) = 0;  // 0 when memory is exhausted
  // False if the driver knows no such allocation, as when the graph that makes it was never launched.
  virtual bool freeAsync(Address address, Stream stream) = 0;
  virtual size_t poolBytes() = 0;
  virtual size_t poolPeakBytes() = 0;  // since the previous call
  virtual void trimPool() = 0;
  virtual size_t graphBytes() = 0;
  virtual void trimGraphs() = 0;
};

}  // namespace shardwright::allocator
