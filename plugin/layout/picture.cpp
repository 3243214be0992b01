#include "plugin/layout/picture.h"

#include <algorithm>

#include "plugin/layout/error.h"

namespace shardwright {
namespace {

constexpr size_t kMaxRows = 16, kMaxColumns = 8;

// Indices of one dim that have the same owners. The last one may stand for all that did not fit.
struct Band {
  Range range;
  bool elided = false;
};

// `dim` is -1 for a direction of the grid that the tensor does not have.
std::vector<Band> bandsOf(const Layout& layout, int dim, size_t limit) {
  if (dim < 0) return {Band{}};
  const int64_t size = layout.shape()[dim];
  std::vector<Band> bands;
  for (int64_t begin = 0; begin < size; begin = bands.back().range.end) {
    int64_t end = size;
    for (const int a : layout.axesAlong(dim)) {
      const Split& split = layout[a].split;
      if (split.pattern().size() > 1)
        end = std::min(end, begin + split.runs({begin, std::min(size, begin + split.period())})[0].length);
    }
    const bool elided = bands.size() + 1 == limit && end < size;
    bands.push_back({{begin, elided ? size : end}, elided});
  }
  return bands;
}

// The split dims come first; the rest only give the grid its second direction.
std::pair<int, int> drawnDims(const Layout& layout) {
  std::vector<int> dims;
  for (const bool split : {true, false})
    for (int d = 0; d < layout.dims() && dims.size() < 2; ++d)
      if (layout.splits(d) == split) dims.push_back(d);
  std::ranges::sort(dims);
  dims.insert(dims.begin(), 2 - dims.size(), -1);
  return {dims[0], dims[1]};
}

void pinOwners(const Layout& layout, int dim, int64_t index, Coordinates& owners) {
  if (dim < 0) return;
  for (const int a : layout.axesAlong(dim)) owners[a] = layout[a].split.runs({index, index + 1})[0].owner;
}

std::string bandText(int dim, const Band& band) {
  return dim < 0 ? "" : text(band.range.begin, ":", band.range.end);
}

std::string ruled(const std::vector<std::vector<std::string>>& cells) {
  std::vector<size_t> widths(cells[0].size());
  for (const auto& row : cells)
    for (size_t c = 0; c < row.size(); ++c) widths[c] = std::max(widths[c], row[c].size());
  std::string rule(widths[0] + 1, ' '), result;
  for (size_t c = 1; c < widths.size(); ++c) rule += '+' + std::string(widths[c] + 2, '-');
  for (const auto& row : cells) {
    std::string line = std::string(widths[0] - row[0].size(), ' ') + row[0];
    const bool heading = &row == cells.data();
    for (size_t c = 1; c < row.size(); ++c)
      line += text(heading ? "   " : " | ", row[c], std::string(widths[c] - row[c].size(), ' '));
    if (!heading) line += " |";
    line.erase(line.find_last_not_of(' ') + 1);
    result += text(line, line.empty() ? "" : "\n", rule, "+\n");
  }
  return result;
}

}  // namespace

std::string ranksText(const Shape& ranks) {
  const size_t n = ranks.size();
  bool even = n > 2;
  for (size_t k = 2; k < n; ++k) even &= ranks[k] - ranks[k - 1] == ranks[1] - ranks[0];
  if (even && ranks[1] - ranks[0] == 1) return text(ranks[0], "-", ranks.back());
  if (even && n > 4) return text(ranks[0], ",", ranks[1], ",..,", ranks.back());
  std::string result;
  for (size_t k = 0; k < std::min<size_t>(n, 4); ++k) result += text(k > 0 ? "," : "", ranks[k]);
  return n > 4 ? text(result, " and ", n - 4, " more") : result;
}

std::string ranksNamed(Shape ranks) {
  std::ranges::sort(ranks);
  return (ranks.size() == 1 ? "rank " : "ranks ") + ranksText(ranks);
}

std::string picture(const Layout& layout, const Shape& ranks) {
  if (layout.numel() == 0) return "no elements\n";
  const Mesh& mesh = layout.mesh();
  const std::vector<Coordinates> places = mesh.everywhere();
  const auto [down, across] = drawnDims(layout);
  const std::vector<Band> columns = bandsOf(layout, across, kMaxColumns);

  std::vector<std::vector<std::string>> cells{{""}};
  for (const Band& column : columns) cells[0].push_back(bandText(across, column));
  for (const Band& row : bandsOf(layout, down, kMaxRows)) {
    auto& line = cells.emplace_back(1, bandText(down, row));
    for (const Band& column : columns) {
      Coordinates owners(mesh.rank(), -1);
      pinOwners(layout, down, row.range.begin, owners);
      pinOwners(layout, across, column.range.begin, owners);
      Shape holders;
      for (size_t r = 0; r < places.size(); ++r)
        if (std::ranges::equal(owners, places[r], [](int owner, int at) { return owner < 0 || owner == at; }))
          holders.push_back(ranks[r]);
      std::ranges::sort(holders);
      line.push_back(row.elided || column.elided ? "..." : ranksText(holders));
    }
  }

  std::string result = down >= 0     ? text("ranks by dim ", down, " (down) and dim ", across, " (across)\n")
                       : across >= 0 ? text("ranks by dim ", across, "\n")
                                     : "ranks\n";
  result += ruled(cells);
  for (int a = 0; a < mesh.rank(); ++a) {
    const Placement& placement = layout[a];
    if (placement.isPending())
      result += text("Along ", mesh.axes[a].name, ", the ranks of a cell hold terms of a pending sum.\n");
    if (placement.isSplit() && placement.dim != down && placement.dim != across)
      result += text("Along ", mesh.axes[a].name, ", the ranks of a cell split dim ", placement.dim, ".\n");
  }
  return result;
}

}  // namespace shardwright
