#include "plugin/host/heap.h"

#include <malloc.h>

#include <algorithm>
#include <array>
#include <climits>
#include <mutex>

#include "plugin/comm/environment.h"

namespace shardwright {
namespace {

constexpr size_t kWorthKeeping = size_t{8} << 20;
// Setting either threshold stops glibc from raising both. These are the most that it would raise them to.
constexpr int kMapThreshold = 32 << 20;
constexpr size_t kTrimThreshold = size_t{64} << 20;

bool isTunedByUser() {
  return std::ranges::any_of(std::array{"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_",
                                        "MALLOC_MMAP_MAX_"},
                             [](const char* name) { return !environmentWord(name).empty(); }) ||
         environmentWord("GLIBC_TUNABLES").find("glibc.malloc.") != std::string::npos;
}

}  // namespace

void keepRoomInHeap(size_t bytes) {
  static std::mutex mutex;
  static size_t kept = kWorthKeeping;
  const std::lock_guard lock(mutex);
  if (bytes <= kept) return;
  kept = bytes;
  if (isTunedByUser()) return;
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, kMapThreshold);
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(std::min<size_t>(kTrimThreshold + bytes, INT_MAX)));
#endif
}

}  // namespace shardwright
