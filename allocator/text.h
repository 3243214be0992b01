// Words and sizes, as people write and read them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace shardwright::allocator {

// In lower case, and without outer blanks.
std::string tidy(std::string_view text);

// "1048576", "1.5GiB", "80 GB". Throws std::invalid_argument, saying what would be valid.
size_t parseBytes(std::string_view text);
std::string formatBytes(size_t bytes);

// Quotes text from a user or a file for a message: shortened, and with control characters escaped.
std::string quote(std::string_view text);

}  // namespace shardwright::allocator
