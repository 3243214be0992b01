#include "tests/simgpu/device/pools.h"

#include <algorithm>

#include "tests/simgpu/device/capture.h"
#include "tests/simgpu/device/memory.h"
#include "tests/simgpu/device/runtime.h"

namespace simgpu::runtime {
namespace {

/// Blocks are neither split nor merged, and the release threshold is only remembered.
struct Pool {
  struct Freed {
    void* address;
    Clock after;
  };

  int device;
  std::map<cudaMemPoolAttr, uint64_t> attributes{{cudaMemPoolReuseFollowEventDependencies, 1},
                                                 {cudaMemPoolReuseAllowOpportunistic, 1},
                                                 {cudaMemPoolReuseAllowInternalDependencies, 1}};
  std::multimap<size_t, Freed> freed;

  /// Each high-water mark is the attribute after its counter.
  void add(cudaMemPoolAttr counter, size_t bytes) {
    uint64_t& high = attributes[static_cast<cudaMemPoolAttr>(counter + 1)];
    high = std::max(high, attributes[counter] += bytes);
  }

  void trim(size_t kept) {
    std::erase_if(freed, [&](const auto& entry) {
      uint64_t& reserved = attributes[cudaMemPoolAttrReservedMemCurrent];
      if (reserved <= kept || !machine().host.covers(entry.second.after)) return false;
      reserved -= entry.first;
      deallocate(entry.second.address);
      return true;
    });
  }

  // The driver may make a stream wait for another's free, unless it is told not to. Here it always does.
  std::pair<void*, size_t> take(size_t bytes, Stream& stream) {
    const auto first = freed.lower_bound(bytes), last = freed.upper_bound(2 * bytes);
    auto found =
        std::find_if(first, last, [&](const auto& entry) { return stream.clock.covers(entry.second.after); });
    if (found == last && first != last && attributes[cudaMemPoolReuseAllowInternalDependencies] != 0) {
      found = first;
      machine().count("stream.wait");
      stream.clock.join(found->second.after);
    }
    if (found != last) {
      const auto entry = freed.extract(found);
      return {entry.mapped().address, entry.key()};
    }
    if (bytes > capacity() - bytesInUse(device)) trim(0);
    machine().count("driver.allocate");
    void* const address = allocate(device, bytes);
    if (address == nullptr) throw Error(cudaErrorMemoryAllocation, "out of memory");
    add(cudaMemPoolAttrReservedMemCurrent, bytes);
    return {address, bytes};
  }
};

struct PoolBlock {
  Pool* pool;
  size_t bytes;
};

/// It keeps its address and its bytes until its graph is gone and the device has been trimmed.
struct GraphBlock {
  int device;
  size_t bytes;
  std::weak_ptr<Graph> graph;
  bool launched = false;
};

struct Pools {
  std::map<int, Pool> defaults;
  std::map<const void*, PoolBlock> blocks;
  std::map<const void*, GraphBlock> graphBlocks;
};

Pools& pools() {
  static auto* const all = new Pools;
  return *all;
}

Pool& poolOf(cudaMemPool_t handle) { return *reinterpret_cast<Pool*>(handle); }

Pool& defaultPool(int device) { return pools().defaults.try_emplace(device, Pool{device}).first->second; }

bool isFlag(cudaMemPoolAttr which) { return which <= cudaMemPoolReuseAllowInternalDependencies; }

Node markLaunched(const void* address, bool launched) {
  return [=](cudaStream_t) {
    const Lock lock(machine().mutex);
    pools().graphBlocks.at(address).launched = launched;
  };
}

void* allocateInGraph(size_t bytes, Stream& stream) {
  stream.capture->requireValid();
  void* const address = allocate(stream.device, bytes);
  if (address == nullptr) throw Error(cudaErrorMemoryAllocation, "out of memory");
  machine().count("graph.allocate");
  pools().graphBlocks[address] = {stream.device, bytes, *stream.capture->graph};
  stream.addNode(markLaunched(address, true));
  return address;
}

void* allocateFrom(Pool& pool, size_t bytes, Stream& stream) {
  if (bytes == 0) return nullptr;
  if (stream.capture != nullptr) return allocateInGraph(bytes, stream);
  stream.clock.join(machine().host);
  const auto [address, size] = pool.take(bytes, stream);
  pool.add(cudaMemPoolAttrUsedMemCurrent, size);
  pools().blocks[address] = {&pool, size};
  return address;
}

void freeAfter(void* address, Stream& stream) {
  const auto inGraph = pools().graphBlocks.find(address);
  if (inGraph != pools().graphBlocks.end()) {
    if (stream.capture != nullptr) return stream.addNode(markLaunched(address, false));
    if (std::exchange(inGraph->second.launched, false)) return;
  } else if (stream.capture != nullptr) {
    stream.capture->refuse(cudaErrorInvalidValue, "a capture can free only what a graph has allocated");
  } else if (const auto entry = pools().blocks.extract(address)) {
    const auto [pool, bytes] = entry.mapped();
    pool->attributes[cudaMemPoolAttrUsedMemCurrent] -= bytes;
    pool->freed.insert({bytes, {address, stream.clock}});
    return;
  }
  throw Error(cudaErrorInvalidValue, "invalid argument");
}

}  // namespace

bool awaitsLaunch(const void* address) {
  const auto found = pools().graphBlocks.find(address);
  return found != pools().graphBlocks.end() && !found->second.launched;
}

extern "C" {

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  return locked([&](Machine&, Lock&) { *pool = reinterpret_cast<cudaMemPool_t>(&defaultPool(device)); });
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  return answer(pool, reinterpret_cast<cudaMemPool_t>(new Pool{properties->location.id}));
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t, const cudaMemAccessDesc*, size_t) { return cudaSuccess; }

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void* value) {
  return locked([&](Machine&, Lock&) {
    auto& attributes = poolOf(pool).attributes;
    const bool isMark = which == cudaMemPoolAttrReservedMemHigh || which == cudaMemPoolAttrUsedMemHigh;
    attributes[which] = isMark          ? attributes[static_cast<cudaMemPoolAttr>(which - 1)]
                        : isFlag(which) ? *static_cast<int*>(value)
                                        : *static_cast<uint64_t*>(value);
  });
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr which, void* value) {
  return locked([&](Machine&, Lock&) {
    const uint64_t found = poolOf(pool).attributes[which];
    isFlag(which) ? answer(static_cast<int*>(value), found) : answer(static_cast<uint64_t*>(value), found);
  });
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t kept) {
  return locked([&](Machine&, Lock&) { poolOf(pool).trim(kept); });
}

cudaError_t cudaMallocFromPoolAsync(void** out, size_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
  return locked([&](Machine& m, Lock&) { *out = allocateFrom(poolOf(pool), bytes, m.stream(stream)); });
}

cudaError_t cudaMallocAsync(void** out, size_t bytes, cudaStream_t handle) {
  return locked([&](Machine& m, Lock&) {
    Stream& stream = m.stream(handle);
    *out = allocateFrom(defaultPool(stream.device), bytes, stream);
  });
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  return locked([&](Machine& m, Lock&) { freeAfter(address, m.stream(stream)); });
}

// One sum stands for all four attributes.
cudaError_t cudaDeviceGetGraphMemAttribute(int device, cudaGraphMemAttributeType, void* value) {
  return locked([&](Machine&, Lock&) {
    uint64_t& total = *static_cast<uint64_t*>(value) = 0;
    for (const auto& [address, block] : pools().graphBlocks)
      total += block.device == device ? block.bytes : 0;
  });
}

cudaError_t cudaDeviceSetGraphMemAttribute(int, cudaGraphMemAttributeType, void*) { return cudaSuccess; }

cudaError_t cudaDeviceGraphMemTrim(int device) {
  return locked([&](Machine&, Lock&) {
    std::erase_if(pools().graphBlocks, [&](const auto& entry) {
      const GraphBlock& block = entry.second;
      if (block.device != device || block.launched || !block.graph.expired()) return false;
      deallocate(const_cast<void*>(entry.first));
      return true;
    });
  });
}

cudaError_t cudaMemPoolExportToShareableHandle(void*, cudaMemPool_t, cudaMemAllocationHandleType, unsigned) {
  return notSimulated("CUDA IPC");
}

}  // extern "C"
}  // namespace simgpu::runtime
