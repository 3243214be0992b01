// Sharing allocations with other processes, as torch.multiprocessing does.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "allocator/cuda/cuda_device.h"
#include "allocator/device_allocator.h"

namespace shardwright::allocator {

struct Gpu {
  Gpu(int index, const Options& options, std::function<void()> reclaim)
      : device(index, options), allocator(device, options, std::move(reclaim)) {}
  CudaDevice device;  // only under the allocator's lock
  DeviceAllocator allocator;
};

// A handle for `backing`. That of a plain segment is CUDA's own, which PyTorch's allocator opens too.
std::string exportHandle(Gpu& gpu, const Backing& backing, const Options& options);

// False for the handles of plain segments and of PyTorch's allocator.
bool isOwnHandle(const std::string& handle);

// Thread-safe. It must outlive the pointers that it returns.
class Importer {
 public:
  // Maps the memory behind `handle` for as long as the pointer lives. Equal handles share one mapping.
  std::shared_ptr<void> open(Gpu& gpu, const std::string& handle);
  void regrant(Gpu& gpu);  // after it has gained a peer

 private:
  struct Import {
    Gpu* gpu;
    Extent pages;  // of size 0 for a block of a pool
    std::weak_ptr<void> pointer;
  };

  void close(const std::string& handle, const Import& import);

  std::mutex mutex_;
  std::unordered_map<std::string, Import> imports_;
  std::map<Ticket, cudaMemPool_t> pools_;
};

}  // namespace shardwright::allocator
