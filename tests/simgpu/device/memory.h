// Device memory. Its addresses lie in a range that the host may not touch, so that dereferencing one crashes
// as it would beside a GPU; the bytes are in a mirror of that range. All calls need the machine's lock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace simgpu {

constexpr size_t kGranule = size_t{2} << 20;

size_t capacity();
size_t bytesInUse(int device);

/// The driver's steps. A page is a number; zero means that the device is full.
char* reserveAddresses(size_t bytes);
uint64_t createPage(int device, size_t bytes);
void releasePage(uint64_t page);
void mapPage(char* address, uint64_t page);
void unmapPages(char* address, size_t bytes);

/// All the steps at once. Null means that the device is full.
void* allocate(int device, size_t bytes);
void deallocate(void* address);

void pin(void* address, size_t bytes);
/// Returns the bytes that were pinned.
size_t unpin(void* address);
bool isPinned(const void* address);

std::optional<int> deviceOf(const void* address);
/// Whether a kernel may use the whole range.
bool isMapped(const void* address, size_t bytes);

}  // namespace simgpu
