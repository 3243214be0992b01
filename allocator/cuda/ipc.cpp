#include "allocator/cuda/ipc.h"

#include <c10/util/Exception.h>

namespace shardwright::allocator {
namespace {

constexpr uint8_t kVersion = 1;
constexpr char kType = 's';  // where PyTorch's handles have 'c' or 'e', so that it refuses these cleanly

// A handle is a Header and its Items, followed for a pool by CUDA's description of the block.
struct Header {
  uint8_t torchVersion = 1;
  char type = kType;
  uint8_t version = kVersion;
  uint8_t fromPool = 0;
  uint32_t items = 0;
};
struct Item {
  Ticket ticket;
  uint64_t size;
};

template <typename T>
void append(std::string& text, const T& value) {
  text.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <typename T>
T read(std::string_view& text) {
  if (text.size() < sizeof(T))
    throw std::invalid_argument("the IPC handle is cut short; share the tensor again");
  T value;
  text.copy(reinterpret_cast<char*>(&value), sizeof value);
  text.remove_prefix(sizeof value);
  return value;
}

// Reserves just the addresses that the pages need, so that a process can hold any number of imports.
Extent mapPages(CudaDevice& device, const std::vector<Item>& items) {
  Extent range;
  for (const Item& item : items) range.size += item.size;
  range.begin = device.reserve(range.size);
  if (range.begin == 0)
    throw DeviceError("no addresses are left for shared memory; delete some shared tensors");
  size_t mapped = 0;
  try {
    for (const Item& item : items) {
      const PageHandle page = device.importPage(item.ticket);
      try {
        device.map({range.begin + mapped, item.size}, page);
      } catch (const DeviceError&) {
        device.releasePage(page);
        throw;
      }
      mapped += item.size;
      device.releasePage(page);  // the mapping keeps the memory
    }
    device.grantAccess(range);
  } catch (const DeviceError&) {
    if (mapped != 0) device.unmap({range.begin, mapped});
    device.unreserve(range);
    throw;
  }
  return range;
}

}  // namespace

std::string exportHandle(Gpu& gpu, const Backing& backing, const Options& options) {
  const bool fromPool = backing.kind == Backing::Kind::Pool;
  if (backing.kind == Backing::Kind::Graph) {
    throw std::invalid_argument(
        "memory that a CUDA graph allocates cannot be shared; share a clone of the tensor");
  }
  if (fromPool && !options.ipc) {
    throw std::invalid_argument(
        "async mode shares memory only with the option ipc=true; set it, or allocate the "
        "tensor inside torch.cuda.use_mem_pool");
  }
  const DriverScope scope(gpu.device.index());
  std::string handle;
  if (backing.kind == Backing::Kind::Segment) {
    cudaIpcMemHandle_t segment{};
    checkCuda(cudaIpcGetMemHandle(&segment, toPointer(backing.extent.begin)), "cudaIpcGetMemHandle");
    append(handle, segment);
    return handle;
  }
  append(handle,
         Header{.fromPool = fromPool, .items = fromPool ? 1 : static_cast<uint32_t>(backing.pages.size())});
  gpu.allocator.locked([&] {
    for (const Page& page : backing.pages)
      append(handle, Item{gpu.device.exportPage(page.handle), page.size});
    if (!fromPool) return;
    append(handle, Item{gpu.device.exportPool(), backing.extent.size});
    cudaMemPoolPtrExportData block{};
    checkCuda(cudaMemPoolExportPointer(&block, toPointer(backing.extent.begin)), "cudaMemPoolExportPointer");
    append(handle, block);
  });
  return handle;
}

bool isOwnHandle(const std::string& handle) {
  static_assert(sizeof(Header) == 8 && sizeof(Item) == 24, "no padding, and never as long as CUDA's handle");
  return handle.size() != sizeof(cudaIpcMemHandle_t) && handle.size() > 1 && handle[1] == kType;
}

std::shared_ptr<void> Importer::open(Gpu& gpu, const std::string& handle) {
  std::string_view rest = handle;
  const auto header = read<Header>(rest);
  if (header.version != kVersion || header.items == 0) {
    throw std::invalid_argument(
        "the IPC handle is from another release of shardwright; use the same in both processes");
  }
  std::vector<Item> items;
  while (items.size() < header.items) items.push_back(read<Item>(rest));

  const std::lock_guard lock(mutex_);
  if (const auto known = imports_.find(handle); known != imports_.end()) {
    if (std::shared_ptr<void> pointer = known->second.pointer.lock()) return pointer;
  }
  Import import{&gpu, {}, {}};
  import.pages = gpu.allocator.locked([&] {
    if (!header.fromPool) return mapPages(gpu.device, items);
    auto description = read<cudaMemPoolPtrExportData>(rest);
    cudaMemPool_t& pool = pools_[items[0].ticket];
    if (!pool) pool = gpu.device.importPool(items[0].ticket);
    const DriverScope scope(gpu.device.index());
    void* block = nullptr;
    checkCuda(cudaMemPoolImportPointer(&block, pool, &description), "cudaMemPoolImportPointer");
    return Extent{toAddress(block), 0};
  });
  std::shared_ptr<void> pointer(toPointer(import.pages.begin),
                                [this, handle, import](void*) { close(handle, import); });
  import.pointer = pointer;
  imports_[handle] = import;
  return pointer;
}

void Importer::close(const std::string& handle, const Import& import) {
  const std::lock_guard lock(mutex_);
  const auto entry = imports_.find(handle);
  if (entry != imports_.end() && entry->second.pointer.expired()) imports_.erase(entry);
  CudaDevice& device = import.gpu->device;
  try {
    import.gpu->allocator.locked([&] {
      device.synchronize();
      if (import.pages.size == 0) return device.freeSegment(import.pages.begin);
      device.unmap(import.pages);
      device.unreserve(import.pages);
    });
  } catch (const DeviceError& error) {
    TORCH_WARN("[shardwright.allocator] shared memory stays mapped: ", error.what());
  }
}

void Importer::regrant(Gpu& gpu) {
  const std::lock_guard lock(mutex_);
  gpu.allocator.locked([&] {
    for (const auto& [handle, import] : imports_) {
      if (import.gpu == &gpu && import.pages.size != 0) gpu.device.grantAccess(import.pages);
    }
  });
}

}  // namespace shardwright::allocator
