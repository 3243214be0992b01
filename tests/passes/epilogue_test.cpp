// The descriptors for cuBLASLt, read by an engine that does on the CPU what that library's manual says.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <random>

#include "ops/fused/linear.h"

namespace shardwright::fused {
namespace {

using at::Tensor;

// Column-major, from the address and the leading dim alone.
Tensor columnMajor(const Tensor& memory, int64_t rows, int64_t columns, int64_t leading) {
  EXPECT_GE(leading, rows);
  return memory.as_strided({rows, columns}, {1, leading});
}

class ManualEngine final : public Engine {
 public:
  int runs = 0;
  bool hasAlgorithm = true;

  bool run(const Gemm& g) override {
    if (!hasAlgorithm) return false;
    ++runs;
    const Tensor a = g.transposeA ? columnMajor(g.a, g.k, g.m, g.lda).t() : columnMajor(g.a, g.m, g.k, g.lda);
    const Tensor b = g.transposeB ? columnMajor(g.b, g.n, g.k, g.ldb).t() : columnMajor(g.b, g.k, g.n, g.ldb);
    const Tensor d = columnMajor(g.d, g.m, g.n, g.ldd).copy_(a.mm(b));
    if (g.aux.defined()) {
      EXPECT_EQ(g.ldAux % (g.activation == Activation::Relu ? 128 : 8), 0);
      EXPECT_GE(g.ldAux, g.m);
    }
    if (g.kind == Gemm::Kind::Forward) forward(g, d);
    if (g.kind == Gemm::Kind::InputGradient) slope(g, d);
    if (g.kind == Gemm::Kind::WeightGradient) g.bias.view({g.n}).copy_(b.sum(0));
    return true;
  }

 private:
  template <class F>
  static void forEachBit(const Gemm& g, const Tensor& d, const F& f) {
    ASSERT_GE(g.aux.numel() * 8, g.ldAux * g.n);
    for (int64_t j = 0; j < g.n; ++j)
      for (int64_t i = 0, bit = j * g.ldAux; i < g.m; ++i, ++bit)
        f(d.data_ptr<float>()[i + j * g.ldd], g.aux.data_ptr<uint8_t>()[bit / 8], 1 << bit % 8);
  }

  static void forward(const Gemm& g, const Tensor& d) {
    if (g.bias.defined()) d.add_(g.bias.view({g.m, 1}));
    if (g.activation == Activation::Gelu) {
      if (g.aux.defined()) columnMajor(g.aux, g.m, g.n, g.ldAux).copy_(d);
      d.copy_(at::gelu(d, "tanh"));
      return;
    }
    if (g.aux.defined())
      forEachBit(g, d,
                 [](float value, uint8_t& byte, int bit) { byte = value > 0 ? byte | bit : byte & ~bit; });
    d.relu_();
  }

  static void slope(const Gemm& g, const Tensor& d) {
    if (g.activation == Activation::Gelu) {
      d.copy_(at::gelu_backward(d, columnMajor(g.aux, g.m, g.n, g.ldAux), "tanh"));
    } else {
      forEachBit(g, d, [](float& value, uint8_t byte, int bit) { value = (byte & bit) != 0 ? value : 0; });
    }
    g.bias.view({g.m}).copy_(d.sum(1));
  }
};

std::pair<Tensor, Tensor> call(const std::string& name, torch::jit::Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(("shardwright::" + name).c_str(), "").callBoxed(stack);
  return {stack.front().toTensor(), stack.back().toTensor()};
}

class Epilogue : public testing::Test {
 protected:
  void SetUp() override {
    at::manual_seed(0);
    setEngine(at::kCPU, &engine);
  }
  void TearDown() override { setEngine(at::kCPU, nullptr); }

  void expectRelu() const {
    EXPECT_TRUE(call("fused_linear", {x, weight, bias, "relu"})
                    .first.allclose(x.mm(weight.t()).add(bias).relu(), 1e-4, 1e-4));
  }

  ManualEngine engine;
  Tensor x = at::randn({3, 5}), weight = at::randn({8, 5}), bias = at::randn({8});
};

TEST_F(Epilogue, AllThreeProductsMatchATenOnRandomShapesAndStrides) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  const auto size = [&] { return std::array<int64_t, 6>{1, 3, 8, 16, 129, 136}[random() % 6]; };
  const auto matrix = [&](int64_t rows, int64_t columns) {
    const unsigned form = random() % 3;
    return form == 0   ? at::randn({rows, columns})
           : form == 1 ? at::randn({columns, rows}).t()
                       : at::randn({rows, columns + 2}).narrow(1, 1, columns);
  };
  const auto close = [](const Tensor& got, const Tensor& want) {
    return got.sizes() == want.sizes() && got.allclose(want, 1e-3, 1e-2);
  };
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t rows = 1 + static_cast<int64_t>(random() % 9), in = size(), out = size(), next = size();
    const bool relu = trial % 2 == 0, fits = relu || out % 8 == 0;
    const char* activation = relu ? "relu" : "gelu_tanh";
    const Tensor input = matrix(rows, in), first = matrix(out, in), second = matrix(next, out),
                 dy = matrix(rows, next);
    const Tensor addend = trial % 3 == 0 ? Tensor() : at::randn({out});
    const Tensor before = addend.defined() ? input.mm(first.t()).add(addend) : input.mm(first.t());
    SCOPED_TRACE(c10::str("trial ", trial));

    int runs = engine.runs;
    const auto [y, aux] = call("fused_linear_forward", {input, first, addend, activation});
    EXPECT_TRUE(close(y, relu ? before.relu() : at::gelu(before, "tanh")));
    EXPECT_EQ(engine.runs > runs, fits);

    runs = engine.runs;
    const auto [slope, sums] =
        call("fused_linear_input_gradient", {dy, second, relu ? y : aux, relu ? aux : Tensor(), activation});
    const Tensor wanted =
        relu ? dy.mm(second).mul(y.gt(0)) : at::gelu_backward(dy.mm(second), before, "tanh");
    EXPECT_TRUE(close(slope, wanted) && close(sums, wanted.sum(0)));
    EXPECT_EQ(engine.runs > runs, fits);

    runs = engine.runs;
    const auto [ofWeight, ofBias] = call("fused_linear_weight_gradient", {dy, input});
    EXPECT_TRUE(close(ofWeight, dy.t().mm(input)) && close(ofBias, dy.sum(0)));
    EXPECT_GT(engine.runs, runs);
  }
}

TEST_F(Epilogue, EachCallIsOneProductFromTheFirstOn) {
  for (int k = 1; k <= 3; ++k) {
    expectRelu();
    EXPECT_EQ(engine.runs, k);
  }
}

TEST_F(Epilogue, DoesWithoutAnEngineThatHasNoAlgorithm) {
  engine.hasAlgorithm = false;
  expectRelu();
  EXPECT_EQ(engine.runs, 0);
}

TEST_F(Epilogue, KeysTellAlignmentsApart) {
  const Tensor memory = at::randn({64});
  EXPECT_GE(alignmentOf(memory), 64);
  EXPECT_EQ(alignmentOf(memory.narrow(0, 2, 8)), 8);
  Gemm aligned, shifted;
  aligned.a = aligned.d = shifted.d = memory;
  shifted.a = memory.narrow(0, 1, 8);
  EXPECT_NE(aligned.key(), shifted.key());
}

}  // namespace
}  // namespace shardwright::fused
