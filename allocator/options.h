// The allocator's settings and their text form, "MODE[,NAME=VALUE]...".
#pragma once

#include <cstddef>
#include <limits>
#include <string_view>

namespace shardwright::allocator {

enum class Mode { Caching, Async };

struct Options {
  Mode mode = Mode::Caching;

  // Caching mode.
  bool streamWaits = true;
  bool stitch = true;
  bool virtualMemory = true;

  // Async mode.
  bool autoFreeOnLaunch = true;
  bool ipc = false;
  double throttle = 0.8;
  size_t releaseThreshold = std::numeric_limits<size_t>::max();

  bool operator==(const Options&) const = default;
};

// Throws std::invalid_argument, saying what would be valid. Letter case and outer blanks are ignored.
Options parseOptions(std::string_view text);

}  // namespace shardwright::allocator
