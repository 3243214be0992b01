#include <gtest/gtest.h>

#include "plugin/layout/assemble.h"
#include "plugin/layout/error.h"
#include "plugin/layout/reshape.h"
#include "plugin/layout/route.h"
#include "tests/plugin/owners.h"

namespace shardwright {
namespace {

const Mesh& grid() {
  return Mesh::define({{"dp", 2, 1, "", "cpu"}, {"tp", 3, 2, "", "cpu"}}, {0, 1, 2, 3, 4, 5});
}

LayoutPtr randomLayout(std::mt19937& random, const Shape& shape) {
  Placements placements;
  for (const Axis& axis : grid().axes) {
    const int dim = between(random, -2, std::ssize(shape) - 1);
    placements.push_back(dim == -2   ? Placement::pending()
                         : dim == -1 ? Placement{}
                                     : Placement::along(dim, randomSplit(random, shape[dim], axis.size)));
  }
  return Layout::make(grid(), shape, placements);
}

// The row-major numbers of the elements that a rank holds.
Shape elementsAt(const Layout& layout, const Coordinates& at) {
  Shape elements{0};
  for (int d = 0; d < layout.dims(); ++d) {
    const IndexSet held = layout.indices(d, at);
    Shape longer;
    for (const int64_t outer : elements)
      for (const Range& range : held.ranges())
        for (int64_t i = range.begin; i < range.end; ++i) longer.push_back(outer * layout.shape()[d] + i);
    elements = longer;
  }
  return elements;
}

TEST(Layout, LaterAxesCutThePiecesOfEarlierOnes) {
  EXPECT_EQ(parseLayout("S0,S0", grid(), {13})->indices(0), IndexSet(Range{11, 13}));
  EXPECT_EQ(parseLayout("F0,S0", grid(), {12})->indices(0), IndexSet(Range{10, 12}));
}

TEST(Layout, CutsGroupsAlike) {
  EXPECT_EQ(parseLayout("S0/4:2:2,R", grid(), {16})->indices(0),
            IndexSet(std::vector<Range>{{4, 8}, {10, 12}, {14, 16}}));
}

TEST(Layout, IsInterned) {
  EXPECT_EQ(parseLayout("s-1, r", grid(), {4, 6}), parseLayout("S1,R", grid(), {4, 6}));
}

TEST(Notation, PrintsShapes) {
  EXPECT_EQ(shapeText(*parseLayout("S0,S1", grid(), {8, 4})), "[8@dp,4@tp]");
  EXPECT_EQ(shapeText(*parseLayout("R,P", grid(), {8, 4})), "[8,4]{sum:tp}");
}

TEST(Notation, ReadsBackWhatItPrints) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 300; ++trial) {
    const LayoutPtr layout = randomLayout(random, {between(random, 1, 12), between(random, 1, 12)});
    EXPECT_EQ(parseLayout(placementsText(*layout), grid(), layout->shape()), layout)
        << placementsText(*layout);
  }
}

TEST(Notation, RefusesWhatIsMalformed) {
  for (const char* text : {"", "R", "R,R,R", "X,R", "S,R", "S2,R", "S0/0,R", "S0/3,R", "S0[4@2],R", "S0[,R",
                           "S99999999999999999999,R", "S0/1000000000,R"})
    EXPECT_THROW(parseLayout(text, grid(), {8, 4}), Refusal) << text;
}

TEST(Reshape, GivesEachRankTheSameElements) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  const std::vector<Shape> shapes{{24}, {4, 6}, {6, 4}, {2, 3, 4}, {1, 24}, {3, 1, 8}, {2, 2, 2, 3}};
  for (int trial = 0; trial < 300; ++trial) {
    const Reshape plan =
        planReshape(randomLayout(random, shapes[between(random, 0, 6)]), shapes[between(random, 0, 6)]);
    for (const Coordinates& at : grid().everywhere())
      EXPECT_EQ(elementsAt(*plan.input, at), elementsAt(*plan.output, at));
  }
}

TEST(Reshape, FlatteningMovesNothing) {
  const LayoutPtr layout = parseLayout("S1,S2", grid(), {3, 5, 7});
  EXPECT_EQ(planReshape(layout, {105}).input, layout);
}

TEST(Route, EndsWithWhatTheRankNeeds) {
  const LayoutPtr layout = parseLayout("S0,S0", grid(), {24});
  const Needs halo = [&](const Coordinates& at) {
    const Range own = layout->indices(0, at).hull();
    return IndexSet(Range{std::max<int64_t>(own.begin - 9, 0), own.end});
  };
  const std::vector<Hop> hops = route(*layout, 0, layout->localShape(), halo);
  ASSERT_EQ(hops.size(), 2);
  EXPECT_EQ(hops.back().need[2][0], IndexSet(Range{11, 24}));
}

TEST(Route, IsSilentExactlyWhenNoRankNeedsAnothersElements) {
  std::mt19937 random(4);  // NOLINT(bugprone-random-generator-seed)
  int silent = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    const Shape shape{between(random, 1, 5), between(random, 1, 5)};
    const LayoutPtr from = randomLayout(random, shape), to = from->with(1, (*randomLayout(random, shape))[1]);
    const Hop hop = hopBetween(*from, *to, 1);
    int64_t moved = 0;
    for (int p = 0; p < 3; ++p) {
      for (int q = 0; q < 3; ++q) {
        const int64_t shared = volume(intersect(from->box({1, p}), to->box({1, q})));
        EXPECT_EQ(volume(intersect(hop.have[p], hop.need[q])), shared);
        moved += p == q ? 0 : shared;
      }
    }
    EXPECT_EQ(hop.isSilent(), moved == 0);
    silent += moved == 0 ? 1 : 0;
  }
  EXPECT_GT(silent, 50);
}

// Work that grew with the square of an axis would not end here.
TEST(Layout, WorksOnALongAxis) {
  constexpr int kLong = 1 << 14;
  const Mesh& mesh = Mesh::define({{"dp", kLong, 5, "", "cpu"}, {"tp", 4, 1, "", "cpu"}}, {});
  const LayoutPtr rows = parseLayout("S0,S0", mesh, {8 * kLong - 1, 6});
  EXPECT_EQ(rows->indices(0), IndexSet(Range{42, 44}));
  EXPECT_EQ(placementsText(*rows), "S0,S0");
  EXPECT_TRUE(rows->isContiguousAlong(0));
  const auto own = [&](const Coordinates& at) { return rows->indices(0, at); };
  for (const Hop& hop : route(*rows, 0, rows->localShape(), own)) EXPECT_TRUE(hop.isSilent());
  EXPECT_FALSE(hopBetween(*rows, *rows->with(0, Placement::along(1, Split::chunk(6, kLong))), 0).isSilent());
}

TEST(Reshape, KeepsASplitOverMoreRanksThanThereMayBeRuns) {
  const Mesh& mesh = Mesh::define({{"dp", 2 * Split::kMaxRuns, 0, "", "cpu"}}, {});
  const LayoutPtr layout = parseLayout("S0", mesh, {2 * Split::kMaxRuns, 3, 5});
  EXPECT_EQ(planReshape(layout, {6 * Split::kMaxRuns, 5}).input, layout);
  const LayoutPtr flipped = layout->resized(0, layout->shape()[0], &Split::flipped);
  EXPECT_EQ(parseLayout(placementsText(*flipped), mesh, layout->shape()), flipped);
}

TEST(Assemble, JoinsUnevenPiecesAndRefusesOthers) {
  std::vector<Shape> pieces{{1, 4}, {1, 4}, {1, 4}, {5, 4}, {5, 4}, {5, 4}};
  EXPECT_EQ(assemble(grid(), "S0,R", pieces, "x")->indices(0), IndexSet(Range{1, 6}));
  pieces.back() = {5, 3};
  EXPECT_THROW(assemble(grid(), "S0,R", pieces, "x"), Refusal);
}

}  // namespace
}  // namespace shardwright
