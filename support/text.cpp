#include "support/text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

namespace shardwright::support {
namespace {

constexpr std::array<std::string_view, 5> kUnits{"B", "KiB", "MiB", "GiB", "TiB"};

std::string digits(double value, std::chars_format format, int precision) {
  std::array<char, 400> buffer{};
  return {buffer.data(), std::to_chars(buffer.begin(), buffer.end(), value, format, precision).ptr};
}

size_t scaleToUnit(double& bytes) {
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return unit;
}

[[noreturn]] void failOnSize(std::string_view text, std::string_view what) {
  fail(what, " is ", inQuotes(text), "; give a number and a unit, such as 24GB, 24g or 512MiB.");
}

}  // namespace

std::string piece(double value) { return digits(value, std::chars_format::general, 10); }

std::string fixed(double value, int decimals) { return digits(value, std::chars_format::fixed, decimals); }

std::string lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

std::string_view trim(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  while (true) {
    const size_t end = text.find(separator);
    parts.emplace_back(trim(text.substr(0, end)));
    if (end == std::string_view::npos) return parts;
    text.remove_prefix(end + 1);
  }
}

std::string join(std::span<const std::string> parts, std::string_view separator) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) text += cat(i == 0 ? "" : separator, parts[i]);
  return text;
}

std::string printable(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (std::iscntrl(static_cast<unsigned char>(c)) != 0) c = '?';
  }
  return result;
}

std::string inQuotes(std::string_view text) {
  constexpr size_t kLongest = 80;
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result = "'";
  for (const char c : text.substr(0, kLongest)) {
    const bool control = std::iscntrl(static_cast<unsigned char>(c)) != 0;
    result += control ? std::string{'\\', 'x', kHex[c / 16], kHex[c % 16]} : std::string{c};
  }
  return result + (text.size() > kLongest ? "...'" : "'");
}

std::string spelling(std::string_view text) {
  std::string result = lower(text);
  std::erase_if(result, [](unsigned char c) { return std::isalnum(c) == 0; });
  return result;
}

int chooseWord(std::string_view word, std::span<const std::string_view> words, std::string_view what) {
  for (size_t i = 0; i < words.size(); ++i) {
    if (spelling(word) == spelling(words[i])) return static_cast<int>(i);
  }
  const std::vector<std::string> known(words.begin(), words.end());
  fail(what, " is ", inQuotes(word), "; use one of: ", join(known, ", "), ".");
}

std::optional<double> parseNumber(std::string_view text) {
  text = trim(text);
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || !std::isfinite(value)) return std::nullopt;
  return value;
}

uint64_t parseByteCount(std::string_view text, std::string_view what) {
  const std::string word = lower(trim(text));
  const size_t unitAt = word.find_last_of("0123456789.") + 1;
  const double count = parseNumber(word.substr(0, unitAt)).value_or(-1);
  const std::string_view unit = trim(std::string_view(word).substr(unitAt));
  const size_t power = unit.empty() ? 0 : std::string_view("bkmgt").find(unit[0]);
  const bool known = power != std::string_view::npos &&
                     (unit.size() <= 1 || (power > 0 && (unit.substr(1) == "b" || unit.substr(1) == "ib")));
  const double bytes = known ? std::ldexp(count, 10 * static_cast<int>(power)) : -1;
  if (bytes < 0 || bytes > 0x1p64) failOnSize(text, what);
  return bytes == 0x1p64 ? UINT64_MAX : static_cast<uint64_t>(bytes);  // UINT64_MAX is read as 2^64
}

int64_t parseBytes(std::string_view text, std::string_view what) {
  if (parseNumber(text)) failOnSize(text, what);
  const uint64_t bytes = parseByteCount(text, what);
  if (bytes < 1 || bytes > 1ULL << 50U) fail(what, " is ", inQuotes(text), "; give from 1 B to 1024 TiB.");
  return static_cast<int64_t>(bytes);
}

std::string formatBytes(double bytes) {
  const size_t unit = scaleToUnit(bytes);
  return cat(fixed(bytes, bytes == std::floor(bytes) ? 0 : 2), " ", kUnits[unit]);
}

std::string formatBytesUp(int64_t bytes) {
  auto scaled = static_cast<double>(bytes);
  const size_t unit = scaleToUnit(scaled);
  return cat(std::ceil(scaled * 100) / 100, " ", kUnits[unit]);
}

std::string formatSeconds(double seconds) {
  if (seconds >= 1) return fixed(seconds, 3) + " s";
  return seconds >= 1e-3 ? fixed(seconds * 1e3, 2) + " ms" : fixed(seconds * 1e6, 1) + " us";
}

std::string formatTable(const Table& rows, std::string_view alignment) {
  std::vector<size_t> widths(alignment.size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      text += alignment[i] == 'r' ? cat("  ", padding, row[i]) : cat("  ", row[i], padding);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

}  // namespace shardwright::support
