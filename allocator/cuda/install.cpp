#include <cstdlib>

#include "allocator/cuda/torch_allocator.h"
#include "allocator/shardwright_allocator.h"

using shardwright::allocator::Options;
using shardwright::allocator::TorchAllocator;

namespace {

thread_local std::string latestError;

int fail(int status, const std::string& why) {
  latestError = "[shardwright.allocator] " + why;
  return status;
}

}  // namespace

int shardwright_try_install_allocator(const char* text) {
  const bool fromEnvironment = !text;
  if (fromEnvironment) text = std::getenv("SHARDWRIGHT_ALLOCATOR");
  if (fromEnvironment && (!text || !*text)) text = "caching";
  Options options;
  try {
    options = shardwright::allocator::parseOptions(text);
  } catch (const std::invalid_argument& error) {
    return fail(SHARDWRIGHT_BAD_OPTIONS,
                (fromEnvironment ? "SHARDWRIGHT_ALLOCATOR: " : "") + std::string(error.what()));
  }

  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const TorchAllocator* ours = TorchAllocator::installed();
  if (ours && ours->options() == options) return SHARDWRIGHT_INSTALLED;
  auto* current = c10::cuda::CUDACachingAllocator::get();
  if (current->initialized()) {
    return fail(SHARDWRIGHT_TOO_LATE, "CUDA has already started with the allocator '" + current->name() +
                                          (ours ? "' and other options" : "'") +
                                          ". Install before the first use of CUDA, or set "
                                          "SHARDWRIGHT_ALLOCATOR and import shardwright first.");
  }
  (new TorchAllocator(options, ours ? ours->native() : *current))->install();
  return SHARDWRIGHT_INSTALLED;
}

const char* shardwright_allocator_error() { return latestError.c_str(); }

void shardwright_install_allocator() {
  TORCH_CHECK(shardwright_try_install_allocator(nullptr) == SHARDWRIGHT_INSTALLED, latestError);
}

int shardwright_allocator_checks_launches() {
  const TorchAllocator* ours = TorchAllocator::installed();
  return ours && !ours->options().autoFreeOnLaunch;
}

uint64_t shardwright_allocator_latest_capture() { return TorchAllocator::latestCapture; }

uint64_t shardwright_allocator_unfreed(uint64_t capture) {
  TorchAllocator* ours = TorchAllocator::installed();
  return ours ? ours->unfreedIn(capture) : 0;
}
