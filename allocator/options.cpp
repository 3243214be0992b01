#include "allocator/options.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdio>
#include <set>
#include <stdexcept>
#include <utility>

namespace shardwright::allocator {
namespace {

std::string tidy(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kBlanks)));
  std::string result(text.substr(0, text.find_last_not_of(kBlanks) + 1));
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

bool parseFlag(const std::string& value) {
  if (value == "true" || value == "1" || value == "on" || value == "yes") return true;
  if (value == "false" || value == "0" || value == "off" || value == "no") return false;
  throw std::invalid_argument(quote(value) + " is neither true nor false");
}

double parseShare(const std::string& value) {
  double share = -1;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), share);
  const bool inRange = share >= 0 && share <= 1;
  if (error != std::errc() || end != value.data() + value.size() || !inRange) {
    throw std::invalid_argument(quote(value) + " is not a number from 0 to 1");
  }
  return share;
}

struct Setting {
  std::string_view name;
  Mode mode;
  void (*apply)(Options&, const std::string&);
};

template <auto Field, auto Parse>
void assign(Options& options, const std::string& value) {
  options.*Field = Parse(value);
}

constexpr std::array<Setting, 7> kSettings{{
    {"stream_waits", Mode::Caching, assign<&Options::streamWaits, parseFlag>},
    {"stitch", Mode::Caching, assign<&Options::stitch, parseFlag>},
    {"virtual_memory", Mode::Caching, assign<&Options::virtualMemory, parseFlag>},
    {"auto_free_on_launch", Mode::Async, assign<&Options::autoFreeOnLaunch, parseFlag>},
    {"ipc", Mode::Async, assign<&Options::ipc, parseFlag>},
    {"throttle", Mode::Async, assign<&Options::throttle, parseShare>},
    {"release_threshold", Mode::Async, assign<&Options::releaseThreshold, parseBytes>},
}};

const Setting& findSetting(const std::string& name, Mode mode) {
  std::string valid;
  for (const Setting& setting : kSettings) {
    if (setting.mode != mode) continue;
    if (setting.name == name) return setting;
    valid.append(valid.empty() ? "" : ", ").append(setting.name);
  }
  const bool otherMode = std::ranges::find(kSettings, name, &Setting::name) != kSettings.end();
  throw std::invalid_argument(
      (otherMode ? "option " + quote(name) + " belongs to the other mode" : "unknown option " + quote(name)) +
      "; the options of " + (mode == Mode::Async ? "async" : "caching") + " mode are " + valid);
}

}  // namespace

Options parseOptions(std::string_view text) {
  const auto nextItem = [&text] {
    const size_t length = std::min(text.size(), text.find(','));
    std::string item = tidy(text.substr(0, length));
    text.remove_prefix(std::min(text.size(), length + 1));
    return item;
  };
  Options options;
  const std::string mode = nextItem();
  if (mode != "caching" && mode != "async") {
    throw std::invalid_argument("unknown mode " + quote(mode) + "; the modes are caching and async");
  }
  options.mode = mode == "async" ? Mode::Async : Mode::Caching;

  std::set<std::string> seen;
  while (!text.empty()) {
    const std::string item = nextItem();
    if (item.empty()) continue;
    const size_t equals = item.find_first_of("=:");  // PYTORCH_CUDA_ALLOC_CONF's users write a colon
    const std::string name = tidy(item.substr(0, equals));
    const Setting& setting = findSetting(name, options.mode);
    try {
      if (equals == std::string::npos) throw std::invalid_argument("no value; write " + name + "=VALUE");
      if (!seen.insert(name).second) throw std::invalid_argument("given twice; keep one");
      setting.apply(options, tidy(item.substr(equals + 1)));
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument("option " + name + ": " + error.what());
    }
  }
  return options;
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
