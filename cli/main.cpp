#include <cstdio>
#include <exception>

#include "cli/commands.h"
#include "cli/process.h"
#include "support/error.h"
#include "support/text.h"

namespace shardwright::cli {
namespace {

constexpr const char* kUsage = R"(usage: shardwright COMMAND [options]

  search            find the fastest parallel plan that fits in memory
  estimate          predict the step time and memory of one configuration
  profile hardware  measure collectives and matrix products, under torchrun
  profile model     measure or derive the time and memory of a model's layers
  replay            replay an allocation trace
  demo              train a model on two ranks, beside one device
  doctor            report versions, and what works in this installation

Start with:  shardwright search config.json --gpu H100 --gpus 8
Each command takes --help.
)";

int run(const Arguments& all) {
  const auto word = [&](size_t i) { return i < all.size() ? all[i] : ""; };
  const auto after = [&](int words) { return Arguments(all.begin() + words, all.end()); };
  const auto asksHelp = [&](size_t i) { return word(i) == "--help" || word(i) == "-h" || word(i) == "help"; };
  if (word(0) == "search") return searchCommand(after(1));
  if (word(0) == "estimate") return estimateCommand(after(1));
  if (word(0) == "demo" || word(0) == "doctor") becomePython("shardwright_cli", all);
  if (word(0) == "replay") becomeReplay(after(1));
  if (word(0) == "profile" && word(1) == "hardware") return profileHardwareCommand(after(2));
  if (word(0) == "profile" && word(1) == "model") return profileModelCommand(after(2));
  if (all.empty() || asksHelp(0) || (word(0) == "profile" && asksHelp(1))) {
    std::fputs(kUsage, all.empty() ? stderr : stdout);
    return all.empty() ? 1 : 0;
  }
  if (word(0) == "profile")
    planner::fail("say what to profile: `shardwright profile hardware` or `shardwright profile model`.");
  planner::fail("unknown command ", planner::inQuotes(word(0)), ". See `shardwright --help`.");
}

}  // namespace
}  // namespace shardwright::cli

int main(int argc, char** argv) {
  try {
    const int status = shardwright::cli::run({argv + 1, argv + argc});
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
      shardwright::planner::fail("cannot write to standard output.");
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shardwright: %s\n", error.what());
    return 1;
  }
}
