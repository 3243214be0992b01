#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace shardwright {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// Reports bad input. A message gives the cause and then the remedy.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(text("[shardwright] ", parts...));
}

}  // namespace shardwright
