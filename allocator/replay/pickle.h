// Reads Python's pickle format, protocols 2 to 5, as plain data. It has no way to name or call a function:
// a file that asks for one is refused.
#pragma once

#include <cstdint>
#include <deque>
#include <istream>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright::allocator {

struct PickleValue {
  enum class Type : uint8_t { Other, Integer, Text, Sequence, Dict };
  Type type = Type::Other;
  uint64_t bits = 0;  // an integer modulo 2^64, or an index into the pickle's tables
};

// Containers refer to each other by index and nothing recurses, so no nesting or cycle can exhaust the stack.
class Pickle {
 public:
  static constexpr size_t kMostText = size_t{1} << 28U;
  static constexpr size_t kMostNesting = 1000;

  // Throws BadInput. Sequences stored under the key `dropped` are emptied, to save memory.
  Pickle(std::istream& in, std::string_view dropped);

  PickleValue root() const { return root_; }
  std::string_view text(PickleValue value) const;                  // empty for other types
  const std::vector<PickleValue>& items(PickleValue value) const;  // likewise
  const PickleValue* find(PickleValue dict, std::string_view key) const;

 private:
  class Parser;

  std::deque<std::string> texts_;
  std::deque<std::vector<PickleValue>> containers_;  // a dict's keys and values alternate
  PickleValue root_;
};

}  // namespace shardwright::allocator
