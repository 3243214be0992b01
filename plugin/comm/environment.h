// Settings from the environment, read afresh at each call. Letter case and blanks do not matter.
#pragma once

#include <string>

namespace shardwright {

/// The variable's value in lower case and without blanks; empty if it is not set.
std::string environmentWord(const char* name);
/// Whether the variable is set to anything but 0, false, no or off; `usual` if it is not set.
bool environmentFlag(const char* name, bool usual = false);

}  // namespace shardwright
