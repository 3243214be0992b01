#include "plugin/layout/assemble.h"

#include <algorithm>

#include "plugin/layout/error.h"

namespace shardwright {

std::string rankText(const Mesh& mesh, const Coordinates& at) {
  std::string result;
  for (int a = 0; a < mesh.rank(); ++a) result += text(a == 0 ? "(" : ",", mesh.axes[a].name, "=", at[a]);
  return result + ")";
}

LayoutPtr assemble(const Mesh& mesh, std::string_view placements, const std::vector<Shape>& pieces,
                   std::string_view name) {
  const std::vector<Coordinates> ranks = mesh.everywhere();
  const auto misfit = [&](size_t r, const std::string& remedy) {
    refuse("the pieces of ", name, " form no tensor under '", placements, "': rank ",
           rankText(mesh, ranks[r]), " has shape ", shapeText(pieces[r]), " and rank ",
           rankText(mesh, ranks[0]), " has ", shapeText(pieces[0]), ". ", remedy);
  };
  for (size_t r = 0; r < ranks.size(); ++r)
    if (pieces[r].size() != pieces[0].size()) misfit(r, "Give all pieces the same number of dims.");

  Shape shape = pieces[0];
  const std::vector<Word> words = parseWords(placements, mesh, std::ssize(shape));
  Placements result(words.size());
  for (size_t a = 0; a < words.size(); ++a) result[a].kind = words[a].kind;
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    std::vector<int> axes;
    for (const bool stored : {false, true})
      for (int a = 0; a < mesh.rank(); ++a)
        if (words[a].dim == dim && words[a].stored == stored) axes.push_back(a);
    if (axes.empty()) continue;
    std::vector<std::vector<Run>> runs(axes.size());
    shape[dim] = 0;
    for (const Coordinates& at : mesh.around(axes)) {
      Coordinates first(at.size(), 0);
      for (const int a : axes) first[a] = at[a];
      const int64_t length = pieces[mesh.position(first)][dim];
      for (size_t k = 0; k < axes.size(); ++k) runs[k].push_back({length, at[axes[k]]});
      shape[dim] += length;
    }
    for (size_t k = 0; k < axes.size(); ++k)
      result[axes[k]] = Placement::along(dim, Split(shape[dim], runs[k]), words[axes[k]].stored);
  }

  const bool exact =
      std::ranges::any_of(words, [](const Word& w) { return w.ratios.size() > 1 || !w.runs.empty(); });
  LayoutPtr layout =
      exact ? parseLayout(placements, mesh, shape) : Layout::make(mesh, shape, std::move(result));
  for (size_t r = 0; r < ranks.size(); ++r)
    for (int d = 0; d < layout->dims(); ++d)
      if (layout->indices(d, ranks[r]).size() != pieces[r][d])
        misfit(r, layout->splits(d)
                      ? "Cut the pieces as sw.local_slices says."
                      : text("Dim ", d, " is not split, so it must agree: pad it (parallelize takes pad=)."));
  return layout;
}

}  // namespace shardwright
