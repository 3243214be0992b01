// shardwright replay: how much memory the allocator would have needed for a recorded program.
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "allocator/replay/replay.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "cli/python.h"
#include "cli/report.h"

namespace shardwright::cli {

using namespace planner;

namespace {

using allocator::Workload;

CommandSpec replaySpec() {
  return {
      "replay",
      "FILE",
      "Says how much memory shardwright's allocator would have needed for a recorded program. It needs no\n"
      "GPU. FILE is from torch.cuda.memory._dump_snapshot, or a text trace; - reads standard input.",
      {{"device", "N", "only this device of a snapshot"},
       {"capacity", "SIZE", "of the device, such as 80GiB; exit with 1 if the program does not fit"},
       {"options", "TEXT", "caching mode's options, such as stitch=false,stream_waits=true"},
       {"json", "", "print JSON, with sizes in bytes"}}};
}

void refuseByFirstByte(unsigned char first) {
  constexpr std::string_view kRemedy = "; pass the file that torch.cuda.memory._dump_snapshot wrote";
  const auto isOneOf = [&](std::string_view bytes) { return std::ranges::count(bytes, first) != 0; };
  if (isOneOf("\x1f")) fail("the file is compressed; run `gzip -dc FILE | shardwright replay -`");
  if (isOneOf("P")) fail("this looks like a zip archive, such as torch.save writes", kRemedy);
  if (isOneOf("{[<"))
    fail("this looks like JSON or HTML, such as the profiler and the viewer write", kRemedy);
  if (isOneOf("(}"))
    fail("this looks like a pickle of protocol 0 or 1; save it again with protocol 2 or later");
}

// Empty if Python has refused a snapshot.
std::vector<Workload> readRecording(const std::string& path) {
  constexpr unsigned char kPickleStart = 0x80;
  // The first byte is read without a buffer, so that Python can read the rest even of a pipe.
  unsigned char first = 0;
  const bool opened = path == "-" || std::freopen(path.c_str(), "r", stdin) != nullptr;
  const ssize_t count = opened ? read(STDIN_FILENO, &first, 1) : -1;
  if (count < 0) fail("cannot read it: ", std::strerror(errno), "; name a snapshot or a text trace");
  if (count == 0) fail("the file is empty; pass the file that torch.cuda.memory._dump_snapshot wrote");
  refuseByFirstByte(first);
  if (first != kPickleStart) {
    std::ungetc(first, stdin);
    return allocator::readTrace(stdin);
  }
  std::vector<Workload> workloads;
  const auto take = [&](std::FILE* trace) { workloads = allocator::readTrace(trace, false); };
  if (!readFromPython("shardwright_cli.snapshot", {printable(path)}, take)) workloads.clear();
  return workloads;
}

void keepDevice(std::vector<Workload>& workloads, const std::string& device) {
  const auto present = mapped(workloads, [](const Workload& workload) { return cat(workload.device); });
  std::erase_if(workloads, [&](const Workload& workload) { return cat(workload.device) != device; });
  if (workloads.empty())
    fail("nothing was allocated on device ", inQuotes(device), "; choose from ", join(present, ", "));
}

struct Replayed {
  const Workload& workload;
  size_t capacity;
  allocator::Outcome outcome;
  std::optional<size_t> leastCapacity;
};

std::string reportReplay(const Replayed& replayed, bool capacityGiven) {
  const auto& [workload, capacity, outcome, leastCapacity] = replayed;
  Table rows;
  const auto row = [&rows, live = static_cast<double>(workload.peakLiveBytes)](const char* label,
                                                                               double bytes) {
    rows.push_back({label, formatBytes(bytes), fixed(bytes / live, 3) + " x live"});
  };
  row("peak live", workload.peakLiveBytes);
  if (workload.recordedPeakReserved) row("peak reserved, as recorded", *workload.recordedPeakReserved);
  if (!outcome.outOfMemory) row("peak reserved, shardwright", outcome.usage.peakReserved);
  if (leastCapacity) row("shardwright fits in", *leastCapacity);
  std::string text =
      cat("device ", workload.device, ": ", workload.allocations, " allocations\n", formatTable(rows, "lrr"));
  if (outcome.outOfMemory) {
    text += cat("  It does not fit in ", formatBytes(capacity), ". ", *outcome.outOfMemory, "\n");
  } else {
    text += cat("  ", outcome.usage.driverCalls, " driver calls, ", outcome.usage.streamWaits,
                " waits between streams, ", outcome.usage.hostSyncs, " host syncs\n");
    if (capacityGiven) text += cat("  It fits in ", formatBytes(capacity), ".\n");
  }
  if (!workload.hasHistory) {
    text +=
        "  The snapshot has no history, so this covers only the blocks that were live at the dump.\n"
        "  Call torch.cuda.memory._record_memory_history() before the steps.\n";
  }
  return text;
}

Json replayToJson(const Replayed& replayed) {
  const auto orNull = [](std::optional<size_t> bytes) { return bytes ? Json(*bytes) : Json(); };
  const auto& [workload, capacity, outcome, leastCapacity] = replayed;
  return Json::object({{"device", workload.device},
                       {"has_history", workload.hasHistory},
                       {"fits", !outcome.outOfMemory},
                       {"allocations", workload.allocations},
                       {"peak_live_bytes", workload.peakLiveBytes},
                       {"recorded_peak_reserved_bytes", orNull(workload.recordedPeakReserved)},
                       {"peak_reserved_bytes", outcome.usage.peakReserved},
                       {"least_capacity_bytes", orNull(leastCapacity)},
                       {"driver_calls", outcome.usage.driverCalls},
                       {"stream_waits", outcome.usage.streamWaits},
                       {"host_syncs", outcome.usage.hostSyncs}});
}

}  // namespace

int replayCommand(Arguments arguments) {
  Options options(replaySpec(), std::move(arguments));
  const allocator::Options policy =
      allocator::parseOptions("caching," + options.text("options").value_or(""));
  std::optional<size_t> capacity;
  if (const auto text = options.text("capacity")) capacity = parseByteCount(*text, "--capacity");
  if (capacity > 4 * allocator::kMostLiveBytes)
    fail("--capacity is at most ", formatBytes(4 * allocator::kMostLiveBytes), ".");
  const std::optional<std::string> device = options.text("device");
  const bool asJson = options.flag("json");
  options.requireAllUsed("on a replay");

  std::vector<Workload> workloads;
  try {
    workloads = readRecording(options.operand());
    if (workloads.empty()) return kReplayFailed;
    if (device) keepDevice(workloads, *device);
  } catch (const Error& error) {
    fail(printable(options.operand()), ": ", error.what());
  }
  Json devices = Json::list();
  bool fits = true;
  for (const Workload& workload : workloads) {
    const size_t bytes = capacity.value_or(ampleCapacity(workload));
    const Replayed replayed{workload, bytes, replay(workload, policy, bytes),
                            leastCapacity(workload, policy)};
    fits = fits && !replayed.outcome.outOfMemory;
    devices.push(replayToJson(replayed));
    if (!asJson) print(reportReplay(replayed, capacity.has_value()));
  }
  if (asJson) print(Json::object({{"version", 1}, {"devices", devices}}).dump());
  return fits ? 0 : 1;
}

}  // namespace shardwright::cli
