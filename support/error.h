#pragma once

#include <concepts>
#include <stdexcept>
#include <string>
#include <string_view>

namespace shardwright::support {

// A fault in what the user gave. The message names the cause and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline std::string piece(std::string_view text) { return std::string(text); }
inline std::string piece(std::integral auto value) { return std::to_string(value); }
std::string piece(double value);

template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::string text;
  ((text += piece(parts)), ...);
  return text;
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(cat(parts...));
}

}  // namespace shardwright::support
