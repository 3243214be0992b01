#include "plugin/comm/environment.h"

#include <cctype>
#include <cstdlib>

#include "support/text.h"

namespace shardwright {

std::string environmentWord(const char* name) {
  const char* value = std::getenv(name);
  std::string word = support::lower(value != nullptr ? value : "");
  std::erase_if(word, [](unsigned char c) { return std::isspace(c) != 0; });
  return word;
}

bool environmentFlag(const char* name, bool usual) {
  const std::string word = environmentWord(name);
  return word.empty() ? usual : word != "0" && word != "false" && word != "no" && word != "off";
}

}  // namespace shardwright
