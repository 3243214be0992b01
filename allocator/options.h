// The allocator's settings and their text form, "MODE[,NAME=VALUE]...".
#pragma once

#include <cstddef>
#include <limits>
#include <string_view>

namespace shardwright::allocator {

enum class Mode { Caching, Async };

// By default a stream waits for another only once memory has run out: the other may be in a send that is
// received only after this one's later work.
struct Options {
  Mode mode = Mode::Caching;

  // Caching mode.
  bool streamWaits = false;
  bool stitch = true;
  bool virtualMemory = true;

  // Async mode.
  bool autoFreeOnLaunch = true;
  bool ipc = false;
  double throttle = 1;
  size_t releaseThreshold = std::numeric_limits<size_t>::max();

  bool operator==(const Options&) const = default;
};

// Throws std::invalid_argument, saying what would be valid. Letter case and outer blanks are ignored.
Options parseOptions(std::string_view text);

}  // namespace shardwright::allocator
