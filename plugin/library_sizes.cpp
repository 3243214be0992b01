// Gives Python the parser and the formatter of sizes that the command and the allocator use.
#include <torch/library.h>

#include "support/text.h"

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def("parse_bytes(str text, str what) -> int", [](const std::string& text, const std::string& what) {
    return shardwright::support::parseBytes(text, what);
  });
  m.def("format_bytes(float count) -> str",
        [](double count) { return shardwright::support::formatBytes(count); });
}
