// Splits as plain lists with one owner per index, which the tests compare against.
#pragma once

#include <random>

#include "plugin/layout/split.h"

namespace shardwright {

using Owners = std::vector<int>;

inline Owners ownersOf(const Split& split) {
  Owners owners;
  for (const Run& run : split.runs({0, split.size()})) owners.insert(owners.end(), run.length, run.owner);
  return owners;
}

inline Split splitOf(const Owners& owners) {
  std::vector<Run> runs;
  for (const int owner : owners) runs.push_back({1, owner});
  return {std::ssize(owners), runs};
}

inline int between(std::mt19937& random, int64_t low, int64_t high) {
  return static_cast<int>(std::uniform_int_distribution<int64_t>(low, high)(random));
}

inline Split randomSplit(std::mt19937& random, int64_t size, int ranks) {
  std::vector<Run> pattern(between(random, 1, 4));
  for (Run& run : pattern) run = {between(random, 1, 4), between(random, 0, ranks - 1)};
  return {size, pattern};
}

}  // namespace shardwright
