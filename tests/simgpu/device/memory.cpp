#include "tests/simgpu/device/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <memory>

#include "tests/simgpu/device/races.h"

namespace simgpu {
namespace {

constexpr size_t kAddressSpace = size_t{1} << 43;
// Fresh memory up to this size holds NaNs, so that reading it shows.
constexpr size_t kPoisonedBytes = size_t{4} << 20;
constexpr int kReservation = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

std::atomic<char*> bottom = nullptr;

/// A part of one sparse file, which lasts while a handle or a mapping refers to it.
struct Page {
  int device;
  uint64_t offset;
  size_t bytes;
  Page(int device, size_t bytes);
  ~Page();
};

struct Memory {
  int file = memfd_create("simgpu", MFD_CLOEXEC);
  uint64_t fileEnd = kGranule;
  size_t addressesUsed = 0;
  std::map<int, size_t> inUse;
  std::map<uint64_t, std::shared_ptr<Page>> handles;
  std::map<const char*, std::shared_ptr<Page>> mappings;
  std::map<const char*, size_t> pinned;
};

Memory& memory() {
  static auto* const one = new Memory;
  return *one;
}

void require(bool holds, const char* step) {
  if (!holds) throw Error(cudaErrorInvalidValue, text("[simgpu] could not ", step));
}

size_t roundUp(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

Page::Page(int device, size_t bytes) : device(device), offset(memory().fileEnd), bytes(bytes) {
  memory().fileEnd += bytes;
  require(ftruncate(memory().file, static_cast<off_t>(memory().fileEnd)) == 0, "grow the device's memory");
  memory().inUse[device] += bytes;
}

Page::~Page() {
  fallocate(memory().file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
  memory().inUse[device] -= bytes;
}

size_t lengthOf(size_t bytes) { return bytes; }
size_t lengthOf(const std::shared_ptr<Page>& page) { return page->bytes; }

template <class Map>
const typename Map::value_type* entryAround(const Map& map, const void* address) {
  auto entry = map.upper_bound(static_cast<const char*>(address));
  if (entry == map.begin()) return nullptr;
  --entry;
  return address < entry->first + lengthOf(entry->second) ? &*entry : nullptr;
}

template <class Map>
bool spans(const Map& map, const char* at, size_t bytes) {
  for (const char* end = at + bytes; at < end;) {
    const auto* entry = entryAround(map, at);
    if (entry == nullptr) return false;
    at = entry->first + lengthOf(entry->second);
  }
  return true;
}

}  // namespace

void* hostAddress(const void* address) {
  char* const at = static_cast<char*>(const_cast<void*>(address));
  char* const first = bottom;
  return first != nullptr && first <= at && at < first + kAddressSpace ? at + kAddressSpace : at;
}

size_t capacity() { return setting("SIMGPU_MEMORY_MIB", 16384) << 20; }
size_t bytesInUse(int device) { return memory().inUse[device]; }

char* reserveAddresses(size_t bytes) {
  if (bottom == nullptr) {
    void* range = mmap(nullptr, 2 * kAddressSpace + kGranule, PROT_NONE, kReservation, -1, 0);
    require(range != MAP_FAILED, "reserve the device's addresses");
    bottom = pointerTo(roundUp(reinterpret_cast<uintptr_t>(range), kGranule));
  }
  char* const address = bottom + memory().addressesUsed;
  memory().addressesUsed += roundUp(bytes, kGranule) + kGranule;  // Never reused, and with a gap behind.
  require(memory().addressesUsed <= kAddressSpace, "find free device addresses");
  return address;
}

uint64_t createPage(int device, size_t bytes) {
  if (bytes > capacity() - bytesInUse(device)) return 0;
  const auto page = std::make_shared<Page>(device, bytes);
  memory().handles[page->offset] = page;
  machine().useContext(device);
  return page->offset;
}

void releasePage(uint64_t page) { require(memory().handles.erase(page) == 1, "release an unknown page"); }

void mapPage(char* address, uint64_t handle) {
  require(memory().handles.contains(handle) && !deviceOf(address), "map this page here");
  const std::shared_ptr<Page>& page = memory().handles[handle];
  require(mmap(hostAddress(address), page->bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
               memory().file, static_cast<off_t>(page->offset)) != MAP_FAILED,
          "map a page");
  memory().mappings[address] = page;
}

void unmapPages(char* address, size_t bytes) {
  require(spans(memory().mappings, address, bytes), "unmap addresses that are not mapped");
  require(mmap(hostAddress(address), bytes, PROT_NONE, kReservation | MAP_FIXED, -1, 0) != MAP_FAILED,
          "unmap pages");
  memory().mappings.erase(memory().mappings.find(address), memory().mappings.lower_bound(address + bytes));
  forgetAccesses(address, bytes);
}

void* allocate(int device, size_t bytes) {
  if (bytes > capacity()) return nullptr;
  const uint64_t page = createPage(device, roundUp(bytes, getpagesize()));
  if (page == 0) return nullptr;
  char* const address = reserveAddresses(bytes);
  mapPage(address, page);
  releasePage(page);
  std::memset(hostAddress(address), 0xFF, std::min(bytes, kPoisonedBytes));
  return address;
}

void deallocate(void* address) {
  const auto found = memory().mappings.find(static_cast<char*>(address));
  require(found != memory().mappings.end(), "free an address that was not allocated");
  unmapPages(static_cast<char*>(address), found->second->bytes);
}

void pin(void* address, size_t bytes) { memory().pinned[static_cast<char*>(address)] = bytes; }

size_t unpin(void* address) {
  const auto entry = memory().pinned.extract(static_cast<char*>(address));
  require(!entry.empty(), "unpin memory that is not pinned");
  forgetAccesses(address, entry.mapped());
  return entry.mapped();
}

bool isPinned(const void* address) { return entryAround(memory().pinned, address) != nullptr; }

std::optional<int> deviceOf(const void* address) {
  const auto* entry = entryAround(memory().mappings, address);
  return entry != nullptr ? std::optional(entry->second->device) : std::nullopt;
}

bool isMapped(const void* address, size_t bytes) {
  const auto* at = static_cast<const char*>(address);
  return spans(memory().mappings, at, bytes) || spans(memory().pinned, at, bytes);
}

}  // namespace simgpu
