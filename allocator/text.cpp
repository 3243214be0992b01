#include "allocator/text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdio>
#include <limits>
#include <stdexcept>
#include <utility>

namespace shardwright::allocator {

std::string tidy(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kBlanks)));
  std::string result(text.substr(0, text.find_last_not_of(kBlanks) + 1));
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

size_t parseBytes(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, double>, 10> kUnits{{{"", 1},
                                                                        {"b", 1},
                                                                        {"kb", 1e3},
                                                                        {"mb", 1e6},
                                                                        {"gb", 1e9},
                                                                        {"tb", 1e12},
                                                                        {"kib", 0x1p10},
                                                                        {"mib", 0x1p20},
                                                                        {"gib", 0x1p30},
                                                                        {"tib", 0x1p40}}};
  const std::string value = tidy(text);
  double number = -1;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), number);
  const std::string unit = tidy(value.substr(end - value.data()));
  for (const auto& [name, scale] : kUnits) {
    if (error != std::errc() || name != unit) continue;
    const double bytes = number * scale;
    if (bytes == 0x1p64) return std::numeric_limits<size_t>::max();  // what UINT64_MAX rounds to
    if (bytes >= 0 && bytes < 0x1p64) return static_cast<size_t>(bytes);
  }
  throw std::invalid_argument(quote(text) + " is not a size; write bytes, or a unit as in 512MiB or 80GB");
}

std::string formatBytes(size_t bytes) {
  if (bytes < 1024) return std::to_string(bytes) + " bytes";
  constexpr std::array<const char*, 4> kUnits{"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); unit++) value /= 1024;
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.2f %s", value, kUnits[unit]);
  return text.data();
}

std::string quote(std::string_view text) {
  constexpr size_t kLongest = 200;
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result = "'";
  for (const unsigned char c : text.substr(0, kLongest)) {
    if (c < ' ' || c == 0x7f) {
      result += {'\\', 'x', kHex[c / 16], kHex[c % 16]};
    } else {
      result += static_cast<char>(c);
    }
  }
  return result + (text.size() > kLongest ? "...'" : "'");
}

}  // namespace shardwright::allocator
