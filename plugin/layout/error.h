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

/// Bad input. Python sees a RuntimeError, whereas std::invalid_argument is a ValueError in some releases of
/// torch.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A message gives the cause and then the remedy.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Refusal(text("[shardwright] ", parts...));
}

}  // namespace shardwright
