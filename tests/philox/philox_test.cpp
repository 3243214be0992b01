// Pieces drawn by the kernel's code on the CPU, against the pieces of what one device draws.
#include <ATen/ops/from_blob.h>
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "ops/random/philox_plan.h"
#include "tests/philox/one_device.h"

namespace shardwright::philox {
namespace {

using at::Tensor;
using Quirk = OneDevice::Quirk;
using Sizes = std::vector<int64_t>;

Tensor pieceIn(Tensor whole, const Box& box) {
  for (size_t d = 0; d < box.size(); ++d) {
    Sizes indices;
    for (const Range& range : box[d].ranges())
      for (int64_t i = range.begin; i < range.end; ++i) indices.push_back(i);
    whole = whole.index_select(d, at::from_blob(indices.data(), {box[d].size()}, at::kLong));
  }
  return whole;
}

struct Case {
  Op op = Op::Normal;
  Sizes sizes = {96, 128}, strides = {128, 1};
  Box box = {IndexSet(Range{0, 96}), IndexSet(Range{64, 128})};
  double first = 0.25, second = 1.7;
  at::ScalarType dtype = at::kFloat;
  int64_t storageOffset = 0;
  bool zeroInput = false;
};

Case rowsOf(int64_t rows, Range held) {
  return {.sizes = {rows, 128}, .box = {IndexSet(held), IndexSet(Range{0, 128})}};
}

class Philox : public testing::Test, public Engine {
 protected:
  OneDevice device;
  at::Generator generator =
      at::make_generator<CountingGenerator>(0x123456789ABCDEF0, (uint64_t{4} << 32) - 8);
  bool capturing = false;
  int wholes = 0, launches = 0;

  void SetUp() override { setEngine(at::kCPU, this); }
  void TearDown() override { setEngine(at::kCPU, nullptr); }

  uint32_t threads(at::Device) override {
    return capturing ? 0 : 256 * device.processors * device.blocksEach;
  }
  void run(const Launch& launch, at::ScalarType dtype, at::Device) override {
    ++launches;
    const auto one = dtype == at::kFloat  ? drawItem<float>
                     : dtype == at::kHalf ? drawItem<at::Half>
                                          : drawItem<at::BFloat16>;
    for (uint32_t k = itemsOf(launch.block); k-- > 0;) one(launch, k);
  }

  Request requestFor(const Case& c) const {
    return {c.op,      c.first,         c.second, at::dtype(c.dtype), generator, c.sizes,
            c.strides, c.storageOffset, c.box};
  }

  // Expects `way` to give the pieces of one device's results, and to move the generator as far.
  void expectOneDevice(const Case& c, const decltype(&draw)& way) {
    Request request = requestFor(c);
    const Tensor input = at::empty_strided(c.sizes, c.strides, c.dtype).zero_();
    if (c.op == Op::Dropout) request.input = pieceIn(c.zeroInput ? input : input.normal_(), c.box);
    const uint64_t start = generator.get_offset();
    Pieces wanted = device.draw(request, input);
    for (Tensor& result : wanted) result = pieceIn(result, c.box);
    const uint64_t end = generator.get_offset();
    generator.set_offset(start);
    const Pieces got = way(request, [&] {
      ++wholes;
      generator.set_offset(end);
      return wanted;
    });
    EXPECT_TRUE(std::ranges::equal(got, wanted, &Tensor::equal));
    EXPECT_EQ(generator.get_offset(), end);
  }

  // Whether the draw, which must be right in any case, did without the whole.
  bool alone(const Case& c) {
    const int before = wholes;
    expectOneDevice(c, draw);
    return wholes == before;
  }
};

// The kernel with no comparison to hide its faults.
Pieces unchecked(const Request& request, const std::function<Pieces()>& fromWhole) {
  Engine& engine = *engineFor(at::kCPU);
  const std::optional<DrawPlan> plan = planOf(request, engine.threads(at::kCPU));
  if (!plan) return fromWhole();
  auto& state = *request.generator.get<CountingGenerator>();
  return carryOut(*plan, request, engine, state.key,
                  std::exchange(state.offset, state.offset + plan->advance));
}

Case randomCase(std::mt19937& random) {
  const auto below = [&](int64_t n) { return static_cast<int64_t>(random() % n); };
  Case c{.op = static_cast<Op>(below(4)), .first = below(100) / 101.0, .second = 1 + below(100) / 33.0};
  if (below(3) == 0) c.op = Op::Dropout;
  c.dtype = std::array{at::kFloat, at::kHalf, at::kBFloat16}[below(3)];
  c.storageOffset = below(3) == 0 ? below(16) : 0;
  const int64_t dims = 1 + below(4);
  c.sizes.clear();
  c.box.clear();
  for (int64_t d = 0; d < dims; ++d) {
    const int64_t size = 1 + below(std::array{12000, 170, 40, 19}[dims - 1]);
    c.sizes.push_back(size);
    // Whole, a chunk, a chunk of each of some equal groups, or of unequal ones. A chunk may be empty.
    const int64_t style = below(4), ranks = style == 0 ? 1 : 2 + below(3), rank = below(ranks);
    const int64_t equal = ceilDiv(size, style == 2 ? 2 + below(9) : 1);
    IndexSet& held = c.box.emplace_back();
    for (int64_t begin = 0, end = 0; begin < size; begin = end) {
      end = std::min(size, begin + (style == 3 ? 1 + below(size) : equal));
      const int64_t chunk = ceilDiv(end - begin, ranks);
      held.append({begin + rank * chunk, std::min(end, begin + (rank + 1) * chunk)});
    }
  }
  Sizes order(dims);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  c.strides.resize(dims);
  int64_t stride = 1;
  for (const int64_t d : order) c.strides[d] = std::exchange(stride, stride * c.sizes[d]);
  return c;
}

TEST_F(Philox, RandomPiecesAreThoseOfOneDevice) {
  constexpr int kCases = 600;
  std::array<int, 4> longByWidth{};
  int empty = 0, ragged = 0;
  for (int seed = 0; seed < kCases; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    device = {1 + seed % 3, 1 + seed % 2};
    const Case c = randomCase(random);
    expectOneDevice(c, unchecked);
    if (const std::optional<DrawPlan> plan = planOf(requestFor(c), threads(at::kCPU))) {
      empty += plan->blocks.empty();
      ragged += plan->blocks.size() > 1;
      longByWidth[plan->launch.grid.widthLog] += plan->advance > 8 && !plan->blocks.empty();
    }
  }
  EXPECT_LT(wholes, kCases / 100);
  EXPECT_GT(std::min({empty, ragged, std::ranges::min(longByWidth)}), 10);
}

TEST_F(Philox, FollowsTheGridOfALargeGpu) {
  device = {132, 8};
  expectOneDevice({Op::Dropout,
                   {2200, 1024},
                   {1024, 1},
                   {IndexSet(Range{0, 2200}), IndexSet(Range{996, 1024})},
                   0.1,
                   0,
                   at::kBFloat16},
                  unchecked);
  EXPECT_EQ(wholes, 0);
}

TEST_F(Philox, ATensorOfFourGibibytesIsDrawnInHalves) {
  constexpr int64_t kRows = 1 << 23, kWholeWords = kRows * 128 / 256;
  const uint64_t start = generator.get_offset();
  const Pieces got = unchecked(requestFor(rowsOf(kRows, {kRows / 2, kRows / 2 + 32})), {});
  EXPECT_EQ(generator.get_offset(), start + 2 * kWholeWords);
  // PyTorch reserves words for the whole, and then for each half as for a tensor of its own.
  generator.set_offset(start + kWholeWords + kWholeWords / 2);
  EXPECT_TRUE(got[0].equal(device.draw(requestFor(rowsOf(32, {0, 32})), {})[0]));
}

TEST_F(Philox, OneComparisonVouchesForItsKindAlone) {
  for (const Op op : {Op::Uniform, Op::Normal, Op::Bernoulli, Op::Dropout}) {
    for (const at::ScalarType dtype : {at::kFloat, at::kHalf, at::kBFloat16}) {
      Case c{.op = op, .second = 1.5, .dtype = dtype};
      c.first = 0.5;
      EXPECT_FALSE(alone(c));
      EXPECT_TRUE(alone(c));
      c.sizes[0] = 200;
      EXPECT_TRUE(alone(c));
      c.box[1] = {};
      EXPECT_TRUE(alone(c));
    }
  }
  EXPECT_FALSE(alone({.op = Op::Dropout, .first = 0.5, .second = 1.5, .storageOffset = 2}));
}

TEST_F(Philox, AComparisonInTheFirstRoundVouchesOnlyForTheSameElements) {
  device = {4, 2, Quirk::LaterRounds};  // a round is 64 rows
  for (const Case& c : {rowsOf(64, {32, 64}), rowsOf(256, {0, 64})}) {
    EXPECT_FALSE(alone(c));
    EXPECT_TRUE(alone(c));
  }
  EXPECT_FALSE(alone(rowsOf(256, {64, 128})));
}

TEST_F(Philox, AComparisonThatMissesALaneVouchesOnlyForTheSameElements) {
  device = {4, 2, Quirk::LastLane};
  EXPECT_FALSE(alone(rowsOf(256, {64, 112})));
  EXPECT_TRUE(alone(rowsOf(256, {64, 112})));
  EXPECT_FALSE(alone(rowsOf(256, {128, 256})));
}

TEST_F(Philox, AComparisonOfFewOrConstantValuesVouchesForNothing) {
  for (const Case& c : {rowsOf(96, {0, 0}), rowsOf(96, {88, 96}), Case{.second = 0},
                        Case{.op = Op::Bernoulli, .first = 1e-5}, Case{.op = Op::Dropout, .zeroInput = true}})
    for (int k = 0; k < 2; ++k) EXPECT_FALSE(alone(c));
  EXPECT_FALSE(alone({.op = Op::Dropout}));
}

TEST_F(Philox, OtherNumbersAndOrdersNeedTheirOwnComparison) {
  for (const auto& [quirk, other] : {std::pair{Quirk::Scale, Case{.second = 2}},
                                     std::pair{Quirk::IndexOrder, Case{.strides = {1, 96}, .second = 1}}}) {
    SetUp();
    device.quirk = quirk;
    EXPECT_FALSE(alone({.second = 1}));
    EXPECT_TRUE(alone({.second = 1}));
    EXPECT_FALSE(alone(other));
    EXPECT_FALSE(alone({.second = 1}));
  }
}

TEST_F(Philox, AMismatchEndsTheUseOfTheKernel) {
  for (const Quirk quirk : {Quirk::LaterRounds, Quirk::LastLane, Quirk::Offset}) {
    SetUp();
    device.quirk = quirk;
    EXPECT_FALSE(alone({}));
    device.quirk = Quirk::None;
    launches = 0;
    for (int k = 0; k < 2; ++k) EXPECT_FALSE(alone({}));
    EXPECT_EQ(launches, 0);
  }
}

TEST_F(Philox, FruitlessComparisonsStop) {
  for (int k = 0; k < 40; ++k) EXPECT_FALSE(alone({.op = Op::Bernoulli, .first = 0}));
  EXPECT_EQ(launches, 32);
}

TEST_F(Philox, LeavesTheRestToTheWholeDraw) {
  EXPECT_FALSE(alone({}));
  capturing = true;
  EXPECT_FALSE(alone({}));
  const auto planned = [&](const Case& c) { return planOf(requestFor(c), 256).has_value(); };
  EXPECT_TRUE(planned(rowsOf((1 << 25) - 1, {0, 1})));
  EXPECT_FALSE(planned(rowsOf(1 << 25, {0, 1})));
  EXPECT_FALSE(planned({.dtype = at::kDouble}));
  EXPECT_FALSE(planned({.op = Op::Dropout, .first = 1}));
  Case ragged = rowsOf(1000, {0, 0});
  for (int64_t k = 0; k < 100; ++k) ragged.box[0].append({4 * k, 4 * k + 1 + k % 2});
  EXPECT_FALSE(planned(ragged));
}

}  // namespace
}  // namespace shardwright::philox
