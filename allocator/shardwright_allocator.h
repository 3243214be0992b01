// The C interface of libshardwright_allocator.so. Install before PyTorch starts CUDA.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { SHARDWRIGHT_INSTALLED = 0, SHARDWRIGHT_BAD_OPTIONS = 1, SHARDWRIGHT_TOO_LATE = 2 };

// Installs the allocator with `options`, "MODE[,NAME=VALUE]...". Null means the value of
// SHARDWRIGHT_ALLOCATOR, or "caching" without one. On failure nothing has changed.
int shardwright_try_install_allocator(const char* options);

// Why this thread's latest attempt failed.
const char* shardwright_allocator_error(void);

// The same as shardwright_try_install_allocator(NULL), but a failure throws c10::Error.
void shardwright_install_allocator(void);

// For auto_free_on_launch=false, which must be enforced where graphs are launched: whether it is set, the
// capture that this thread began last, and how many allocations a second launch of that graph would leak.
int shardwright_allocator_checks_launches(void);
uint64_t shardwright_allocator_latest_capture(void);
uint64_t shardwright_allocator_unfreed(uint64_t capture);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
