// Turns a memory snapshot into workloads. A snapshot holds the blocks as they were at the dump, and the
// latest events before it; what was live before the first event is worked out backwards.
#include <map>
#include <unordered_map>

#include "allocator/replay/pickle.h"
#include "allocator/replay/workload.h"
#include "allocator/text.h"

namespace shardwright::allocator {
namespace {

using Kind = Operation::Kind;
using Type = PickleValue::Type;

constexpr size_t kMostDevices = 128;
// A pickle can repeat a list at two bytes a time, so the file's size is no bound on the work.
constexpr size_t kMostRecords = 50'000'000;

struct Record {
  enum class What : uint8_t { Allocate, FreeRequested, FreeCompleted, Reserve, Release };
  What what;
  Address address;
  size_t bytes;
  uint64_t stream;
  std::optional<PoolId> pool;
  bool delayed = false;  // a free that completed only later: the block was recorded on another stream
};
using What = Record::What;

struct Recording {
  std::vector<Record> events;
  std::vector<Record> liveAtEnd;
  std::map<Address, std::pair<Address, PoolId>> privateSegments;  // by start: the end and the pool
  size_t reservedAtEnd = 0;
};

class SnapshotReader {
 public:
  explicit SnapshotReader(std::istream& in) : pickle_(in, "frames") {}

  std::map<size_t, Recording> read() {
    const PickleValue root = pickle_.root();
    const bool bare = root.type == Type::Sequence;  // what torch.cuda.memory_snapshot() returns
    for (const PickleValue segment : bare ? pickle_.items(root) : list(root, "segments"))
      readSegment(segment);
    if (pickle_.find(root, "device_traces")) {
      size_t device = 0;
      for (const PickleValue trace : list(root, "device_traces")) {
        for (const PickleValue event : counted(trace)) readEvent(recordingOf(device), event);
        device++;
      }
    }
    return std::move(recordings_);
  }

 private:
  [[noreturn]] static void malformed(std::string_view key, const char* type) {
    throw BadInput("this pickle is no memory snapshot: " + quote(key) + " is missing or is not " + type +
                   "; pass the file that torch.cuda.memory._dump_snapshot wrote");
  }
  PickleValue field(PickleValue dict, std::string_view key, Type type, const char* name) const {
    const PickleValue* value = pickle_.find(dict, key);
    if (!value || value->type != type) malformed(key, name);
    return *value;
  }
  uint64_t integer(PickleValue dict, std::string_view key) const {
    return field(dict, key, Type::Integer, "an integer").bits;
  }
  uint64_t integer(PickleValue dict, std::string_view key, uint64_t otherwise) const {
    return pickle_.find(dict, key) ? integer(dict, key) : otherwise;
  }
  size_t size(PickleValue dict, std::string_view key) const {
    const uint64_t bytes = integer(dict, key);
    if (bytes > kMostLiveBytes) malformed(key, "a size of at most 4 TiB");
    return bytes;
  }
  std::string_view text(PickleValue dict, std::string_view key) const {
    return pickle_.text(field(dict, key, Type::Text, "text"));
  }
  const std::vector<PickleValue>& list(PickleValue dict, std::string_view key) {
    return counted(field(dict, key, Type::Sequence, "a list"));
  }
  const std::vector<PickleValue>& counted(PickleValue sequence) {
    const std::vector<PickleValue>& items = pickle_.items(sequence);
    records_ += items.size();
    if (records_ > kMostRecords) {
      throw BadInput("more than " + std::to_string(kMostRecords) +
                     " events and blocks; record with a lower max_entries");
    }
    return items;
  }
  std::optional<PoolId> poolOf(PickleValue dict, std::string_view key) const {
    const PickleValue* value = pickle_.find(dict, key);
    if (!value || pickle_.items(*value).size() != 2) return std::nullopt;
    return PoolId{pickle_.items(*value)[0].bits, pickle_.items(*value)[1].bits};
  }
  Recording& recordingOf(size_t device) {
    if (device >= kMostDevices) malformed("device", "below 128");
    return recordings_[device];
  }

  void readSegment(PickleValue segment) {
    Address address = integer(segment, "address");
    Recording& recording = recordingOf(integer(segment, "device", 0));
    const size_t total = size(segment, "total_size");
    const PoolId pool = poolOf(segment, "segment_pool_id").value_or(kDefaultPool);
    recording.reservedAtEnd += total;
    if (pool != kDefaultPool) recording.privateSegments[address] = {address + total, pool};
    for (const PickleValue block : list(segment, "blocks")) {
      const size_t bytes = size(block, pickle_.find(block, "requested_size") ? "requested_size" : "size");
      if (text(block, "state") == "active_allocated") {
        recording.liveAtEnd.push_back({What::Allocate, address, bytes, integer(segment, "stream", 0), pool});
      }
      address += size(block, "size");
    }
  }

  void readEvent(Recording& recording, PickleValue event) {
    static const std::map<std::string_view, What> kActions{{"alloc", What::Allocate},
                                                           {"free_requested", What::FreeRequested},
                                                           {"free_completed", What::FreeCompleted},
                                                           {"segment_alloc", What::Reserve},
                                                           {"segment_map", What::Reserve},
                                                           {"segment_free", What::Release},
                                                           {"segment_unmap", What::Release}};
    const auto action = kActions.find(text(event, "action"));
    if (action == kActions.end()) return;
    recording.events.push_back({action->second, integer(event, "addr"), size(event, "size"),
                                integer(event, "stream", 0), poolOf(event, "pool_id")});
  }

  Pickle pickle_;
  std::map<size_t, Recording> recordings_;
  size_t records_ = 0;
};

// Walks back from the dump. Marks the delayed frees, and returns the blocks live before the first event.
std::map<Address, Record> unwind(Recording& recording, size_t& peakReserved) {
  std::map<Address, Record> live;
  for (const Record& block : recording.liveAtEnd) live.emplace(block.address, block);
  std::vector<Record>& events = recording.events;
  // Either kind of event can be left out of a recording, with skip_actions.
  if (std::ranges::count(events, What::FreeRequested, &Record::what) == 0) {
    for (Record& event : events) {
      if (event.what == What::FreeCompleted) event.what = What::FreeRequested;
    }
  }
  const bool hasCompletions = std::ranges::count(events, What::FreeCompleted, &Record::what) != 0;
  size_t reserved = peakReserved = recording.reservedAtEnd;
  for (size_t i = events.size(); i-- != 0;) {
    Record& event = events[i];
    if (event.what == What::Allocate) live.erase(event.address);
    if (event.what == What::Reserve) reserved -= std::min(reserved, event.bytes);
    if (event.what == What::Release) peakReserved = std::max(peakReserved, reserved += event.bytes);
    if (event.what != What::FreeRequested) continue;
    const bool atOnce = i + 1 < events.size() && events[i + 1].what == What::FreeCompleted &&
                        events[i + 1].address == event.address;
    event.delayed = hasCompletions && !atOnce;
    live.insert_or_assign(event.address, event);
  }
  return live;
}

class Converter {
 public:
  explicit Converter(Recording& recording) : recording_(recording) {}

  Workload convert() {
    size_t peakReserved = 0;
    for (const auto& [address, block] : unwind(recording_, peakReserved)) allocate(block);
    for (const Record& event : recording_.events) {
      if (event.what == What::Allocate) allocate(event);
      if (event.what == What::FreeRequested) free(event);
      if (event.what != What::FreeCompleted) continue;
      if (const auto mark = pending_.extract(event.address)) builder_.add(Kind::Done, mark.mapped());
    }
    Workload workload = builder_.take();
    workload.recordedPeakReserved = peakReserved;
    workload.hasHistory = std::ranges::count(recording_.events, What::Allocate, &Record::what) != 0;
    return workload;
  }

 private:
  template <typename Key>
  static uint32_t numberOf(std::map<Key, uint32_t>& numbers, const Key& key) {
    return numbers.try_emplace(key, numbers.size()).first->second;
  }

  PoolId poolOf(const Record& record) const {
    if (record.pool) return *record.pool;
    const auto above = recording_.privateSegments.upper_bound(record.address);
    if (above == recording_.privateSegments.begin()) return kDefaultPool;
    const auto& [end, pool] = std::prev(above)->second;
    return record.address < end ? pool : kDefaultPool;
  }

  void allocate(const Record& record) {
    if (const auto stale = slots_.extract(record.address)) builder_.free(stale.mapped());
    slots_[record.address] = builder_.allocate(record.bytes, numberOf(streams_, {record.stream, false}),
                                               numberOf(pools_, poolOf(record)));
  }

  // The snapshot does not say which stream delayed a free, so each stream gets an imaginary partner.
  void free(const Record& record) {
    const auto slot = slots_.extract(record.address);
    if (!slot) return;
    if (record.delayed) {
      const uint32_t partner = numberOf(streams_, {record.stream, true});
      builder_.add(Kind::RecordStream, slot.mapped(), partner);
      pending_[record.address] = builder_.mark(partner);
    }
    builder_.free(slot.mapped());
  }

  Recording& recording_;
  WorkloadBuilder builder_;
  std::unordered_map<Address, uint32_t> slots_;
  std::unordered_map<Address, uint32_t> pending_;
  std::map<std::pair<uint64_t, bool>, uint32_t> streams_;
  std::map<PoolId, uint32_t> pools_{{kDefaultPool, 0}};
};

}  // namespace

std::vector<Workload> readSnapshot(std::istream& in) {
  std::vector<Workload> workloads;
  for (auto& [device, recording] : SnapshotReader(in).read()) {
    Workload workload = Converter(recording).convert();
    workload.device = static_cast<int>(device);
    if (workload.peakLiveBytes != 0) workloads.push_back(std::move(workload));
  }
  if (workloads.empty()) {
    throw BadInput(
        "the snapshot holds no allocation; call torch.cuda.memory._record_memory_history() before the "
        "steps, and dump the snapshot after them");
  }
  return workloads;
}

}  // namespace shardwright::allocator
