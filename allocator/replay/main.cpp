// shardwright replay: how much memory this allocator would have needed for a recorded program.
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <system_error>

#include "allocator/replay/replay.h"
#include "allocator/text.h"

namespace shardwright::allocator {
namespace {

constexpr const char* kUsage =
    R"(usage: shardwright replay FILE [--device N] [--capacity SIZE] [--options TEXT] [--json]

Says how much memory shardwright's allocator would have needed for a recorded program. It needs no GPU.

  FILE             from torch.cuda.memory._dump_snapshot, or a text trace; - reads standard input
  --device N       only this device of a snapshot
  --capacity SIZE  replay on a device of this size, such as 80GiB; exit with 1 if the program does not fit
  --options TEXT   caching mode's options, such as stitch=false,stream_waits=true
  --json           print JSON, with sizes in bytes
)";

enum ExitStatus { kFits = 0, kDoesNotFit = 1, kBadInput = 2 };

struct Arguments {
  std::optional<std::string> file;
  std::optional<std::string> device;
  std::optional<size_t> capacity;
  Options options;
  bool json = false;
  bool help = false;
};

struct Report {
  const Workload* workload;
  Outcome outcome;
  std::optional<size_t> leastCapacity;
};

Arguments parseArguments(const std::vector<std::string>& words) {
  Arguments arguments;
  bool onlyFiles = false;
  for (size_t i = 0; i < words.size(); i++) {
    const std::string& word = words[i];
    const std::string name = word.substr(0, word.find('='));
    const auto value = [&] {
      if (name != word) return word.substr(name.size() + 1);
      if (++i == words.size()) throw std::invalid_argument(name + " needs a value");
      return words[i];
    };
    if (onlyFiles || word == "-" || !word.starts_with('-')) {
      if (arguments.file) throw std::invalid_argument("give one file, not also " + quote(word));
      arguments.file = word;
    } else if (word == "--") {
      onlyFiles = true;
    } else if (word == "-h" || word == "--help") {
      arguments.help = true;
    } else if (word == "--json") {
      arguments.json = true;
    } else if (name == "--device") {
      arguments.device = value();
    } else if (name == "--capacity") {
      arguments.capacity = parseBytes(value());
      if (*arguments.capacity > 4 * kMostLiveBytes)
        throw std::invalid_argument("--capacity is at most 16TiB");
    } else if (name == "--options") {
      arguments.options = parseOptions("caching," + value());
    } else {
      throw std::invalid_argument("unknown option " + quote(word));
    }
  }
  if (!arguments.file && !arguments.help) throw std::invalid_argument("no file was given");
  return arguments;
}

std::vector<Workload> load(const Arguments& arguments) {
  std::ifstream file;
  if (*arguments.file != "-") {
    std::error_code ignored;
    if (std::filesystem::is_directory(*arguments.file, ignored))
      throw BadInput("this is a folder; name a file in it");
    file.open(*arguments.file, std::ios::binary);
    if (!file) throw BadInput("cannot open it: " + std::generic_category().message(errno));
  }
  std::vector<Workload> workloads = readWorkloads(file.is_open() ? file : std::cin);
  if (!arguments.device) return workloads;
  std::string present;
  for (Workload& workload : workloads) {
    const std::string device = std::to_string(workload.device.value_or(0));
    if (device == *arguments.device) return {std::move(workload)};
    present.append(present.empty() ? "" : ", ").append(device);
  }
  throw BadInput("nothing was allocated on device " + quote(*arguments.device) + "; choose from " + present);
}

void printText(const Report& report, const Arguments& arguments) {
  const Workload& workload = *report.workload;
  const auto row = [&](const char* label, size_t bytes) {
    std::printf("  %-28s %12s  %.3f x live\n", label, formatBytes(bytes).c_str(),
                static_cast<double>(bytes) / static_cast<double>(workload.peakLiveBytes));
  };
  std::printf("device %d: %zu allocations\n", workload.device.value_or(0), workload.allocations);
  row("peak live", workload.peakLiveBytes);
  if (workload.recordedPeakReserved) row("peak reserved, as recorded", *workload.recordedPeakReserved);
  if (!report.outcome.outOfMemory) row("peak reserved, shardwright", report.outcome.usage.peakReserved);
  if (report.leastCapacity) row("shardwright fits in", *report.leastCapacity);
  const SimulatedDevice::Usage& usage = report.outcome.usage;
  if (report.outcome.outOfMemory) {
    std::printf("  It does not fit in %s. %s\n",
                formatBytes(arguments.capacity.value_or(ampleCapacity(workload))).c_str(),
                report.outcome.outOfMemory->c_str());
  } else {
    std::printf("  %zu driver calls, %zu waits between streams, %zu host syncs\n", usage.driverCalls,
                usage.streamWaits, usage.hostSyncs);
  }
  if (!workload.hasHistory) {
    std::puts(
        "  The snapshot has no history, so this covers only the blocks that were live at the dump.\n"
        "  Call torch.cuda.memory._record_memory_history() before the steps.");
  }
}

void printJson(const std::vector<Report>& reports) {
  std::cout << R"({"version": 1, "devices": [)";
  for (const Report& report : reports) {
    const auto field = [](const char* name, std::optional<size_t> value) {
      std::cout << ", \"" << name << "\": " << (value ? std::to_string(*value) : "null");
    };
    const Workload& workload = *report.workload;
    const SimulatedDevice::Usage& usage = report.outcome.usage;
    std::cout << (&report == reports.data() ? "" : ", ") << std::boolalpha
              << "{\"device\": " << workload.device.value_or(0)
              << ", \"has_history\": " << workload.hasHistory
              << ", \"fits\": " << !report.outcome.outOfMemory;
    field("allocations", workload.allocations);
    field("peak_live_bytes", workload.peakLiveBytes);
    field("recorded_peak_reserved_bytes", workload.recordedPeakReserved);
    field("peak_reserved_bytes", usage.peakReserved);
    field("least_capacity_bytes", report.leastCapacity);
    field("driver_calls", usage.driverCalls);
    field("stream_waits", usage.streamWaits);
    field("host_syncs", usage.hostSyncs);
    std::cout << '}';
  }
  std::cout << "]}\n";
}

int run(const std::vector<std::string>& words) {
  Arguments arguments;
  try {
    arguments = parseArguments(words);
  } catch (const std::invalid_argument& error) {
    std::cerr << "shardwright replay: " << error.what() << "\n\n" << kUsage;
    return kBadInput;
  }
  if (arguments.help) {
    std::cout << kUsage;
    return kFits;
  }
  try {
    const std::vector<Workload> workloads = load(arguments);
    std::vector<Report> reports;
    for (const Workload& workload : workloads) {
      reports.push_back(
          {&workload,
           replay(workload, arguments.options, arguments.capacity.value_or(ampleCapacity(workload))),
           leastCapacity(workload, arguments.options)});
      if (!arguments.json) printText(reports.back(), arguments);
    }
    if (arguments.json) printJson(reports);
    const auto fails = [](const Report& report) { return report.outcome.outOfMemory.has_value(); };
    return std::ranges::any_of(reports, fails) ? kDoesNotFit : kFits;
  } catch (const BadInput& error) {
    std::cerr << "shardwright replay: " << quote(*arguments.file) << ": " << error.what() << '\n';
    return kBadInput;
  }
}

}  // namespace
}  // namespace shardwright::allocator

int main(int argc, char** argv) try {
  std::ios::sync_with_stdio(false);  // or standard input is read a byte at a time
  return shardwright::allocator::run({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "shardwright replay: %s\n", error.what());
  return shardwright::allocator::kBadInput;
}
