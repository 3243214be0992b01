// Reads the text format, one operation a line.
#include <cctype>
#include <charconv>
#include <map>
#include <unordered_map>

#include "allocator/replay/replay.h"
#include "support/files.h"
#include "support/text.h"

namespace shardwright::allocator {
namespace {

using support::fail;
using support::inQuotes;
using Kind = Operation::Kind;
constexpr size_t kLongestLine = 4096;
constexpr uint64_t kVersion = 1;
constexpr size_t kLargestDecoded = 2 * kGiB;

// The next line in lower case, without its comment. It ends at LF, CRLF or CR.
bool readLine(std::FILE* file, std::string& line) {
  line.clear();
  int c = getc_unlocked(file);
  if (c == EOF) return false;
  for (bool comment = false; c != EOF && c != '\n' && c != '\r'; c = getc_unlocked(file)) {
    comment = comment || c == '#';
    if (!comment) line += static_cast<char>(std::tolower(c));
    if (line.size() > kLongestLine) fail("longer than ", kLongestLine, " characters");
  }
  if (const int next = c == '\r' ? getc_unlocked(file) : '\n'; next != '\n') std::ungetc(next, file);
  return true;
}

class TraceParser {
 public:
  void parse(std::string_view line) {
    rest_ = line;
    const std::string_view operation = word();
    if (operation == "alloc") {
      const uint64_t id = number("an id");
      const uint64_t bytes = number("a size in bytes");
      if (blocks_.contains(id)) fail("block ", id, " is already live; free it first");
      const uint32_t owner = stream();
      const uint64_t pool = support::trim(rest_).empty() ? 0 : number("a pool", UINT32_MAX);
      blocks_[id] = allocate(bytes, owner, static_cast<uint32_t>(pool));
    } else if (operation == "free") {
      const auto block = known(blocks_, "block");
      add(Kind::Free, block->second);
      live_ -= sizes_[block->second];
      spareSlots_.push_back(block->second);
      blocks_.erase(block);
    } else if (operation == "record_stream") {
      const uint32_t slot = known(blocks_, "block")->second;
      add(Kind::RecordStream, slot, stream());
    } else if (operation == "mark") {
      const uint64_t id = number("an id");
      marks_[id] = static_cast<uint32_t>(workload_.marks++);
      add(Kind::Mark, marks_[id], stream());
    } else if (operation == "wait") {
      const uint32_t waiter = stream();
      add(Kind::Wait, known(marks_, "mark")->second, waiter);
    } else if (operation == "done") {
      add(Kind::Done, known(marks_, "mark")->second);
    } else if (operation == "sync") {
      add(Kind::Synchronize);
    } else if (operation == "device") {
      const auto device = static_cast<int>(number("a device", kMostDevices - 1));
      finishDevice();
      if (finished_.contains(device)) fail("device ", device, " appears twice; keep its lines together");
      workload_.device = device;
    } else if (operation == "reserved") {
      workload_.recordedPeakReserved = number("a size in bytes");
    } else if (operation == "no_history") {
      workload_.hasHistory = false;
    } else if (operation == "version") {
      if (number("a version") != kVersion) fail("this release reads only version 1; upgrade shardwright");
    } else if (!operation.empty() && operation != "step") {
      fail("unknown operation ", inQuotes(operation),
           "; pass a snapshot, or a trace of alloc, free, record_stream, mark, wait, done, sync and step");
    }
    if (const std::string_view extra = word(); !extra.empty())
      fail("unexpected ", inQuotes(extra), "; write one operation a line");
  }

  std::vector<Workload> take() {
    finishDevice();
    std::vector<Workload> workloads;
    workloads.reserve(finished_.size());
    for (auto& [device, workload] : finished_) workloads.push_back(std::move(workload));
    return workloads;
  }

 private:
  using Ids = std::unordered_map<uint64_t, uint32_t>;

  void finishDevice() {
    if (workload_.peakLiveBytes != 0) finished_[workload_.device] = std::move(workload_);
    workload_ = {};
    blocks_.clear();
    marks_.clear();
    sizes_.clear();
    spareSlots_.clear();
    live_ = 0;
  }
  void add(Kind kind, uint32_t id = 0, uint32_t stream = 0) {
    if (stream >= kMostStreams) fail("more than ", kMostStreams, " streams, which is the limit of a replay");
    workload_.streams = std::max<size_t>(workload_.streams, stream + 1);
    workload_.operations.push_back({kind, id, stream});
  }
  // Returns the block's slot.
  uint32_t allocate(size_t bytes, uint32_t stream, uint32_t pool) {
    if (bytes > kMostLiveBytes - live_) {
      fail("more than ", support::formatBytes(kMostLiveBytes),
           " are live at once, which is the limit of a replay");
    }
    if (spareSlots_.empty()) {
      spareSlots_.push_back(static_cast<uint32_t>(workload_.slots++));
      sizes_.push_back(0);
    }
    const uint32_t slot = spareSlots_.back();
    spareSlots_.pop_back();
    add(Kind::Allocate, slot, stream);
    workload_.operations.back().pool = pool;
    workload_.operations.back().bytes = sizes_[slot] = bytes;
    workload_.allocations++;
    live_ += bytes;
    workload_.peakLiveBytes = std::max(workload_.peakLiveBytes, live_);
    return slot;
  }
  std::string_view word() {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(" \t")));
    const std::string_view result = rest_.substr(0, rest_.find_first_of(" \t"));
    rest_.remove_prefix(result.size());
    return result;
  }
  uint64_t number(std::string_view meaning, uint64_t most = UINT64_MAX) {
    const std::string_view text = word();
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size())
      fail("expected ", meaning, " in plain digits, but found ", inQuotes(text));
    if (value > most) fail("expected ", meaning, " of at most ", most, ", but found ", value);
    return value;
  }
  uint32_t stream() { return static_cast<uint32_t>(std::min<uint64_t>(number("a stream"), kMostStreams)); }
  Ids::iterator known(Ids& ids, std::string_view what) {
    const uint64_t id = number("an id");
    const auto found = ids.find(id);
    if (found == ids.end()) fail(what, " ", id, " does not exist at this point");
    return found;
  }

  std::map<int, Workload> finished_;
  Workload workload_;
  std::vector<size_t> sizes_;  // by slot
  std::vector<uint32_t> spareSlots_;
  size_t live_ = 0;
  Ids blocks_;
  Ids marks_;
  std::string_view rest_;
};

}  // namespace

std::vector<Workload> readTrace(std::FILE* file, bool numberLines) {
  // Only a byte-order mark starts with such a byte. Plain text is not held in memory, so it has no limit.
  std::string decoded;
  support::File inMemory;
  if (std::ungetc(std::getc(file), file) >= 0xef) {
    decoded = support::readText(file, "the trace", kLargestDecoded) + '\n';
    inMemory.reset(file = fmemopen(decoded.data(), decoded.size(), "r"));
  }
  TraceParser parser;
  size_t number = 1;
  try {
    for (std::string line; readLine(file, line); number++) parser.parse(line);
  } catch (const support::Error& error) {
    if (!numberLines) throw;
    fail("line ", number, ": ", error.what());
  }
  if (std::ferror(file) != 0) fail("reading failed at line ", number, "; check the file and its disk");
  std::vector<Workload> workloads = parser.take();
  if (workloads.empty()) fail("the trace allocates nothing; add lines `alloc ID BYTES STREAM`");
  return workloads;
}

}  // namespace shardwright::allocator
