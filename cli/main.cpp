#include <cstdio>
#include <exception>

#include "cli/commands.h"
#include "cli/python.h"
#include "support/error.h"
#include "support/text.h"

namespace shardwright::cli {
namespace {

constexpr const char* kUsage = R"(usage: shardwright COMMAND [options]

  search            find the fastest parallel plan that fits in memory
  estimate          predict the step time and memory of one configuration
  profile hardware  measure collectives and matrix products, under torchrun
  profile model     measure or derive the time and memory of a model's layers
  replay            find the memory that the allocator needs for a recorded program
  verify            run one step of a model beside one device's, and name what differs
  demo              train a model on two ranks, beside one device
  doctor            report versions, and what works in this installation

Start with:  shardwright search config.json --gpu H100 --gpus 8
Each command takes --help.
)";

int run(const Arguments& all) {
  if (all.empty()) {
    std::fputs(kUsage, stderr);
    return 1;
  }
  const std::string& command = all[0];
  const Arguments rest(all.begin() + 1, all.end());
  if (command == "search") return searchCommand(rest);
  if (command == "estimate") return estimateCommand(rest);
  if (command == "replay") return replayCommand(rest);
  if (command == "profile" || command == "demo" || command == "doctor" || command == "verify")
    becomePython("shardwright_cli", all);
  if (command != "--help" && command != "-h" && command != "help")
    support::fail("unknown command ", support::inQuotes(command), ". See `shardwright --help`.");
  std::fputs(kUsage, stdout);
  return 0;
}

}  // namespace
}  // namespace shardwright::cli

int main(int argc, char** argv) {
  const shardwright::cli::Arguments all(argv + 1, argv + argc);
  try {
    const int status = shardwright::cli::run(all);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
      shardwright::support::fail("cannot write to standard output.");
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shardwright: %s\n", error.what());
    return argc > 1 && all[0] == "replay" ? shardwright::cli::kReplayFailed : 1;
  }
}
