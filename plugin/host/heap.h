// Keeping the C heap from shrinking between training steps on the CPU.
//
// zero_grad frees all gradients at once. glibc then hands that memory to the kernel, and the next backward
// pays a page fault for every 4 KiB of it.
#pragma once

#include <cstddef>

namespace shardwright {

/// Lets the heap keep this many free bytes more than glibc would. Does nothing for a small amount, for less
/// than an earlier call's, with another C library, or if the environment tunes malloc.
void keepRoomInHeap(size_t bytes);

}  // namespace shardwright
