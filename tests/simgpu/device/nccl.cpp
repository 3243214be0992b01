// NCCL's interface: communicators, groups, and the checks that NCCL makes or relies on.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "tests/simgpu/device/collectives.h"
#include "tests/simgpu/device/memory.h"
#include "tests/simgpu/device/numbers.h"
#include "tests/simgpu/device/overlap.h"
#include "tests/simgpu/device/pools.h"

struct ncclComm : simgpu::Communicator {
  using Communicator::Communicator;
};

namespace simgpu::nccl {
namespace {

struct Queued {
  ncclComm_t communicator;
  Stream* stream;
  Call call;
};

thread_local int groupDepth = 0;
thread_local std::vector<Queued> group;
thread_local std::string lastMessage;

ncclResult_t refusal(const Error& error) {
  lastMessage = error.what();
  return ncclInvalidUsage;
}

void require(bool holds, const std::string& fault) {
  if (!holds) fail(cudaErrorInvalidValue, fault);
}

ncclResult_t notSimulated(const char* function) {
  lastMessage = text("[simgpu] ", function, " is not simulated");
  return ncclInvalidUsage;
}

ncclComm_t join(Lock& lock, const std::string& name, int size, int rank, int device) {
  require(0 <= rank && rank < size && size <= kMaxRanks, text("there can be no rank ", rank, " of ", size));
  auto* const communicator =
      new ncclComm(name, size, rank, device);  // Kept, to tell a later use from a crash.
  Board::Rank* const ranks = communicator->board.ranks;
  ranks[rank].device = visibleDevices()[device];
  const char* const host = std::getenv("NCCL_HOSTID");
  ranks[rank].host = host != nullptr ? std::hash<std::string>()(host) : 0;
  require(ranks[rank].process.exchange(getpid()) == 0, text("two processes claim rank ", rank));
  machine().count("nccl.communicators");
  runOnHost(lock, *communicator, {Call{{Kind::Join}}});
  for (int a = 0; a < size; ++a)
    for (int b = 0; b < a; ++b)
      require(ranks[a].host != ranks[b].host || ranks[a].device != ranks[b].device,
              text("Duplicate GPU detected: ranks ", b, " and ", a, " are both on device ", ranks[a].device));
  return communicator;
}

void check(const Communicator& communicator, const Stream& stream, const Call& call) {
  if (communicator.board.failed) throw Error(cudaErrorLaunchFailure, communicator.board.failure);
  require(!communicator.board.ranks[communicator.rank].left, call.name() + " on a destroyed communicator");
  require(0 <= call.peer && call.peer < communicator.size, call.describe() + " names no rank");
  require(stream.device == communicator.device, call.name() + " was given another device's stream");
  const size_t in = communicator.inputBytes(call), out = communicator.outputBytes(call);
  for (const auto& [address, bytes] : {std::pair{call.input, in}, {call.output, out}})
    require(bytes == 0 ||
                (isMapped(address, bytes) && deviceOf(address).value_or(stream.device) == stream.device),
            text(call.describe(), " was given memory that is not on cuda:", communicator.device));
  // Buffers may overlap only as NCCL defines in-place calls.
  const auto *input = static_cast<const char*>(call.input), *output = static_cast<const char*>(call.output);
  const size_t chunk = communicator.rank * call.bytes();
  const bool inPlace = in == out ? input == output && call.kind != Kind::AllToAll
                                 : (in < out ? input == output + chunk : output == input + chunk);
  require(in == 0 || out == 0 || input + in <= output || output + out <= input || inPlace,
          call.describe() + " was given buffers that overlap");
}

size_t largerBuffer(const Communicator& communicator, const Call& call) {
  return std::max(communicator.inputBytes(call), communicator.outputBytes(call));
}

// The first message in each direction makes a connection, for which the host waits until the other end asks
// too.
void connect(Lock& lock, Communicator& communicator, const std::vector<Call>& calls) {
  Board::Rank& me = communicator.board.ranks[communicator.rank];
  std::vector<Call> steps;
  for (Call call : calls) {
    const bool sends = call.kind == Kind::Send;
    if ((!sends && call.kind != Kind::Recv) ||
        (sends ? me.sendsTo : me.receivesFrom)[call.peer].exchange(true))
      continue;
    call.kind = sends ? Kind::ConnectTo : Kind::ConnectFrom;
    steps.push_back(call);
  }
  if (!steps.empty()) runOnHost(lock, communicator, steps);
}

void launchCalls(Communicator& communicator, const std::vector<Call>& calls, Stream& stream) {
  machine().count("nccl.launches");
  startCalls(communicator, calls, stream);
  size_t bytes = 0;
  for (const Call& call : calls) bytes += largerBuffer(communicator, call);
  noteCollective(bytes, stream);
  stream.addNode([&communicator, calls](cudaStream_t on) {
    const Lock lock(machine().mutex);
    for (const Call& call : calls) check(communicator, machine().stream(on), call);
    launchCalls(communicator, calls, machine().stream(on));
  });
}

// Each communicator's share of a group is one kernel, which all of its streams wait for and hold up.
void launchGroup(Lock& lock) {
  for (std::vector<Queued> rest = std::exchange(group, {}); !rest.empty();) {
    Communicator& communicator = *rest[0].communicator;
    std::vector<Call> calls;
    std::vector<Stream*> streams;
    std::erase_if(rest, [&](const Queued& queued) {
      if (queued.communicator != &communicator) return false;
      calls.push_back(queued.call);
      streams.push_back(queued.stream);
      return true;
    });
    connect(lock, communicator, calls);
    for (const Stream* stream : streams) streams[0]->clock.join(stream->clock);
    launchCalls(communicator, calls, *streams[0]);
    for (Stream* stream : streams) stream->clock.join(streams[0]->clock);
  }
}

ncclResult_t submit(Signature signature, const void* input, void* output, ncclComm_t communicator,
                    cudaStream_t handle) {
  return lockedOr<refusal>([&](Lock& lock) {
    Call call{signature, input, output};
    if (call.op >= ncclNumOps)
      call.factor = communicator->factors.at(std::exchange(call.op, ncclNumOps) - ncclNumOps);
    Stream& stream = machine().stream(handle, communicator->device);
    check(*communicator, stream, call);
    const bool isMessage = call.kind == Kind::Send || call.kind == Kind::Recv;
    if (call.count == 0 && !isMessage) return;  // NCCL drops these without meeting the other ranks.
    machine().count("nccl." + call.name());
    machine().count("bytes.nccl." + call.name(), largerBuffer(*communicator, call));
    group.push_back({communicator, &stream, call});
    if (groupDepth == 0) launchGroup(lock);
  });
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) { return answer(version, NCCL_VERSION_CODE); }
const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSuccess ? "no error" : "invalid usage";
}
const char* ncclGetLastError(ncclComm_t) { return lastMessage.c_str(); }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return answer(error, ncclSuccess); }
ncclResult_t ncclCommCount(ncclComm_t communicator, int* count) { return answer(count, communicator->size); }
ncclResult_t ncclCommUserRank(ncclComm_t communicator, int* rank) { return answer(rank, communicator->rank); }
ncclResult_t ncclCommCuDevice(ncclComm_t communicator, int* device) {
  return answer(device, communicator->device);
}
ncclResult_t ncclCommRegister(ncclComm_t, void* buffer, size_t, void** handle) {
  return lockedOr<refusal>([&](Lock&) {
    machine().count("nccl.register");
    require(!runtime::awaitsLaunch(buffer),
            "ncclCommRegister was given a graph's address that has no memory");
    *handle = buffer;
  });
}
ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }
ncclResult_t ncclMemAlloc(void** out, size_t bytes) {
  return cudaMalloc(out, bytes) ? ncclUnhandledCudaError : ncclSuccess;
}
ncclResult_t ncclMemFree(void* address) { return cudaFree(address) ? ncclUnhandledCudaError : ncclSuccess; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> made = 0;
  *id = {};
  std::snprintf(id->internal, sizeof(id->internal), "%d-%d", getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* out, int size, ncclUniqueId id, int rank) {
  return lockedOr<refusal>([&](Lock& lock) { *out = join(lock, id.internal, size, rank, currentDevice); });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(out, size, id, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* out, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t*) {
  return ncclCommInitRank(out, size, ids[0], rank);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* out, ncclConfig_t*) {
  return lockedOr<refusal>([&](Lock& lock) {
    using Wish = std::array<int, 3>;
    const Wish mine{color, key, parent->rank};
    std::vector<Wish> wishes(parent->size);
    runOnHost(lock, *parent, {Call{{Kind::Split, sizeof(Wish)}, &mine, wishes.data()}});
    const std::string name = text(parent->name, '-', parent->splits++, 'c', color);
    std::erase_if(wishes, [&](const Wish& wish) { return wish[0] != color; });
    const auto rank = std::ranges::count_if(wishes, [&](const Wish& wish) { return wish < mine; });
    *out = color == NCCL_SPLIT_NOCOLOR ? nullptr : join(lock, name, std::ssize(wishes), rank, parent->device);
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  return lockedOr<refusal>([&](Lock& lock) { machine().synchronize(lock, communicator->clock); });
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  return lockedOr<refusal>([&](Lock&) { leave(*communicator); });
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  const ncclResult_t result = ncclCommFinalize(communicator);
  ncclCommAbort(communicator);
  return result;
}

ncclResult_t ncclGroupStart() {
  ++groupDepth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return lockedOr<refusal>([](Lock& lock) {
    require(groupDepth > 0, "ncclGroupEnd without ncclGroupStart");
    if (--groupDepth == 0) launchGroup(lock);
  });
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t, ncclComm_t communicator) {
  return lockedOr<refusal>([&](Lock&) {
    const void* const value = hostAddress(scalar);
    *op = static_cast<ncclRedOp_t>(ncclNumOps + communicator->factors.size());
    communicator->factors.push_back(type == ncclFloat64    ? *static_cast<const double*>(value)
                                    : type == ncclFloat16  ? float(*static_cast<const Half*>(value))
                                    : type == ncclBfloat16 ? float(*static_cast<const BFloat16*>(value))
                                                           : *static_cast<const float*>(value));
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t communicator, cudaStream_t stream) {
  return submit({Kind::AllReduce, count, type, op}, in, out, communicator, stream);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t communicator, cudaStream_t stream) {
  return submit({Kind::Reduce, count, type, op, root}, in, out, communicator, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t communicator, cudaStream_t stream) {
  return submit({Kind::ReduceScatter, count, type, op}, in, out, communicator, stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  return submit({Kind::Broadcast, count, type, ncclSum, root}, in, out, communicator, stream);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t communicator,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
  return submit({Kind::AllGather, count, type}, in, out, communicator, stream);
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t communicator, cudaStream_t stream) {
  return submit({Kind::AllToAll, count, type}, in, out, communicator, stream);
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t communicator, cudaStream_t stream) {
  return submit({Kind::Gather, count, type, ncclSum, root}, in, out, communicator, stream);
}

ncclResult_t ncclScatter(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                         ncclComm_t communicator, cudaStream_t stream) {
  return submit({Kind::Scatter, count, type, ncclSum, root}, in, out, communicator, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return submit({Kind::Send, count, type, ncclSum, peer}, in, nullptr, communicator, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return submit({Kind::Recv, count, type, ncclSum, peer}, nullptr, out, communicator, stream);
}

// The real library is loaded too, and would crash on these communicators. The labels stand in for prototypes
// that differ between releases.
#define SIMGPU_REFUSE(function)                    \
  ncclResult_t function##Refused() asm(#function); \
  ncclResult_t function##Refused() { return notSimulated(#function); }

SIMGPU_REFUSE(ncclAllGatherConfig)
SIMGPU_REFUSE(ncclAllReduceConfig)
SIMGPU_REFUSE(ncclAlltoAllConfig)
SIMGPU_REFUSE(ncclBroadcastConfig)
SIMGPU_REFUSE(ncclCommGetUniqueId)
SIMGPU_REFUSE(ncclCommGrow)
SIMGPU_REFUSE(ncclCommInitAll)
SIMGPU_REFUSE(ncclCommMemStats)
SIMGPU_REFUSE(ncclCommResume)
SIMGPU_REFUSE(ncclCommRevoke)
SIMGPU_REFUSE(ncclCommShrink)
SIMGPU_REFUSE(ncclCommSuspend)
SIMGPU_REFUSE(ncclCommWindowRegister)
SIMGPU_REFUSE(ncclDevCommCreate)
SIMGPU_REFUSE(ncclGatherConfig)
SIMGPU_REFUSE(ncclGroupSimulateEnd)
SIMGPU_REFUSE(ncclReduceConfig)
SIMGPU_REFUSE(ncclReduceScatterConfig)

}  // extern "C"
}  // namespace simgpu::nccl
