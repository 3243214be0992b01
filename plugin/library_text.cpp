// The operators that read placements and sizes, so that Python needs no parser of its own.
#include <torch/library.h>

#include "plugin/layout/notation.h"
#include "support/text.h"

namespace shardwright {
namespace {

// Each list has an entry per axis. A run is two numbers: its length and its owner.
std::tuple<std::vector<std::string>, Shape, std::vector<Shape>, std::vector<Shape>> placementColumns(
    const std::string& placements) {
  std::vector<std::string> kinds;
  Shape dims;
  std::vector<Shape> groups, runs;
  for (const Word& word : readWords(placements)) {
    kinds.emplace_back(word.kind == Placement::Kind::Whole     ? "whole"
                       : word.kind == Placement::Kind::Pending ? "pending"
                       : word.stored                           ? "stored"
                                                               : "split");
    dims.push_back(word.dim);
    groups.push_back(word.ratios);
    Shape& numbers = runs.emplace_back();
    for (const Run& run : word.runs) numbers.insert(numbers.end(), {run.length, run.owner});
  }
  return {kinds, dims, groups, runs};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def("parse_placements(str placements) -> (str[], int[], int[][], int[][])", placementColumns);
  m.def("parse_bytes(str text, str what) -> int",
        [](const std::string& text, const std::string& what) { return support::parseBytes(text, what); });
  m.def("format_bytes(float count) -> str", support::formatBytes);
}

}  // namespace shardwright
