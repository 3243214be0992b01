// Placements as text, such as "S1/3,R".
#pragma once

#include <string_view>

#include "plugin/layout/layout.h"

namespace shardwright {

/// One placement as written, before it meets a size.
struct Word {
  Placement::Kind kind = Placement::Kind::Whole;
  int64_t dim = -1;
  bool stored = false;
  std::vector<int64_t> ratios{1};
  /// Given only by the explicit form, `S0[3@0+2@1]`.
  std::vector<Run> runs;
};

/// Checks only the spelling. Dims are as written.
std::vector<Word> readWords(std::string_view placements);
/// Checks all that does not depend on sizes. Negative dims count from the end.
std::vector<Word> parseWords(std::string_view placements, const Mesh& mesh, int64_t dims);
LayoutPtr parseLayout(std::string_view placements, const Mesh& mesh, const Shape& shape);

/// Text that parseLayout reads back as the same layout.
std::string placementsText(const Layout& layout);
/// Such as "[8@dp,4@tp]", or "[8,4]{sum:tp}" while a sum is pending.
std::string shapeText(const Layout& layout);
std::string shapeText(const Shape& shape);

}  // namespace shardwright
