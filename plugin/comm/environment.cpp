#include "plugin/comm/environment.h"

#include <cctype>
#include <cstdlib>
#include <string_view>

namespace shardwright {

std::string environmentWord(const char* name) {
  const char* value = std::getenv(name);
  std::string word;
  for (const unsigned char c : std::string_view(value != nullptr ? value : ""))
    if (std::isspace(c) == 0) word += static_cast<char>(std::tolower(c));
  return word;
}

bool environmentFlag(const char* name) {
  const std::string word = environmentWord(name);
  return !word.empty() && word != "0" && word != "false" && word != "no" && word != "off";
}

}  // namespace shardwright
