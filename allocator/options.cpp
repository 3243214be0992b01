#include "allocator/options.h"

#include <algorithm>
#include <array>
#include <set>
#include <stdexcept>

#include "support/text.h"

namespace shardwright::allocator {
namespace {

using support::fail;
using support::inQuotes;

bool parseFlag(const std::string& value) {
  if (value == "true" || value == "1" || value == "on" || value == "yes") return true;
  if (value == "false" || value == "0" || value == "off" || value == "no") return false;
  fail(inQuotes(value), " is neither true nor false");
}

double parseShare(const std::string& value) {
  const double share = support::parseNumber(value).value_or(-1);
  if (share < 0 || share > 1) fail(inQuotes(value), " is not a number from 0 to 1");
  return share;
}

size_t parseSize(const std::string& value) { return support::parseByteCount(value, "the size"); }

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
    {"release_threshold", Mode::Async, assign<&Options::releaseThreshold, parseSize>},
}};

const Setting& findSetting(const std::string& name, Mode mode) {
  std::string valid;
  for (const Setting& setting : kSettings) {
    if (setting.mode != mode) continue;
    if (setting.name == name) return setting;
    valid.append(valid.empty() ? "" : ", ").append(setting.name);
  }
  const bool otherMode = std::ranges::find(kSettings, name, &Setting::name) != kSettings.end();
  throw std::invalid_argument((otherMode ? "option " + inQuotes(name) + " belongs to the other mode"
                                         : "unknown option " + inQuotes(name)) +
                              "; the options of " + (mode == Mode::Async ? "async" : "caching") +
                              " mode are " + valid);
}

}  // namespace

Options parseOptions(std::string_view text) {
  const std::vector<std::string> items = support::split(support::lower(text), ',');
  Options options;
  const std::string& mode = items.front();
  if (mode != "caching" && mode != "async") {
    throw std::invalid_argument("unknown mode " + inQuotes(mode) + "; the modes are caching and async");
  }
  options.mode = mode == "async" ? Mode::Async : Mode::Caching;

  std::set<std::string> seen;
  for (const std::string& item : std::span(items).subspan(1)) {
    if (item.empty()) continue;
    const size_t equals = item.find_first_of("=:");  // PYTORCH_CUDA_ALLOC_CONF's users write a colon
    const std::string name(support::trim(item.substr(0, equals)));
    const Setting& setting = findSetting(name, options.mode);
    try {
      if (equals == std::string::npos) fail("no value; write ", name, "=VALUE");
      if (!seen.insert(name).second) fail("given twice; keep one");
      setting.apply(options, std::string(support::trim(item.substr(equals + 1))));
    } catch (const support::Error& error) {
      throw std::invalid_argument("option " + name + ": " + error.what());
    }
  }
  return options;
}

}  // namespace shardwright::allocator
