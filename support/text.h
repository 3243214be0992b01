#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"

namespace shardwright::support {

inline constexpr int64_t kMiB = 1ULL << 20U;
inline constexpr int64_t kGiB = 1ULL << 30U;

std::string lower(std::string_view text);
std::string_view trim(std::string_view text);
std::vector<std::string> split(std::string_view text, char separator);
std::string join(std::span<const std::string> parts, std::string_view separator);

// The text in quotes, shortened, with control characters escaped: safe to echo to a terminal.
std::string inQuotes(std::string_view text);
std::string printable(std::string_view text);

// Lower case with letters and digits only, so that "ZeRO-3" and "zero3" are one word.
std::string spelling(std::string_view text);

// The position of `word` among `words`, in any spelling. Otherwise an Error that starts with `what`.
int chooseWord(std::string_view word, std::span<const std::string_view> words, std::string_view what);

// A finite number that takes up the whole text.
std::optional<double> parseNumber(std::string_view text);

// "24GB", "24 GiB", "24g", "512m", or plain bytes. Every unit is binary, since that is how GPU memory is
// sold. Otherwise an Error that starts with `what`.
uint64_t parseByteCount(std::string_view text, std::string_view what);
// The same for a budget, from 1 B to 1024 TiB. It needs its unit, since "24" is rarely meant as bytes.
int64_t parseBytes(std::string_view text, std::string_view what);

std::string fixed(double value, int decimals);
std::string formatBytes(double bytes);
// Rounded up, so that the text read back is never less than `bytes`.
std::string formatBytesUp(int64_t bytes);
std::string formatSeconds(double seconds);

using Table = std::vector<std::vector<std::string>>;

// Columns padded to one width each; `alignment` has an l or an r for each column.
std::string formatTable(const Table& rows, std::string_view alignment);

}  // namespace shardwright::support
