// The products of a linear layer: described for an engine, written in ATen, and run on the engine
// wherever it has an algorithm. Nothing is timed, so all ranks choose alike and a new shape costs no wait.
#include "ops/fused/linear.h"
#include <ATen/ops/addmm.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/threshold_backward.h>

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <bit>

#include "plugin/comm/memory.h"
#include "plugin/layout/error.h"
#include "plugin/layout/index_set.h"

namespace shardwright::fused {
namespace {

using at::Tensor;
using Pair = std::tuple<Tensor, Tensor>;

// cuBLASLt wants the aux buffer's leading dim to be a multiple of these.
constexpr int64_t kMaskBits = 128, kAuxElements = 8;

std::array<std::atomic<Engine*>, static_cast<size_t>(c10::DeviceType::COMPILE_TIME_MAX_DEVICE_TYPES)>
    engines{};

Engine* engineFor(const Tensor& a, const Tensor& b) {
  const bool suits = a.is_floating_point() && a.dtype() == b.dtype() && a.device() == b.device() &&
                     a.numel() > 0 && b.numel() > 0;
  return suits ? engines[static_cast<size_t>(a.device().type())].load() : nullptr;
}

// Makes the row-major `left` [n,k] times `right` [k,m], whose column-major reading is D = op(A) op(B).
Gemm productOf(Gemm::Kind kind, Activation activation, const Tensor& left, const Tensor& right) {
  Gemm gemm{kind, activation, right.size(1), left.size(0), left.size(1)};
  const auto place = [](const Tensor& matrix, Tensor& stored, bool& transposed, int64_t& leading) {
    transposed = !matrix.is_contiguous() && matrix.t().is_contiguous();
    stored = transposed ? matrix.t() : matrix.contiguous();
    leading = stored.size(1);
  };
  place(right, gemm.a, gemm.transposeA, gemm.lda);
  place(left, gemm.b, gemm.transposeB, gemm.ldb);
  gemm.d = left.new_empty({gemm.n, gemm.m});
  gemm.ldd = gemm.m;
  return gemm;
}

bool ranFused(Engine& engine, const Gemm& gemm) {
  const c10::DeviceGuard onDevice(gemm.d.device());
  return engine.run(gemm);
}

Tensor withLeadingDims(const Tensor& rows, const Tensor& like) {
  if (like.dim() == 2) return rows;
  c10::SymDimVector sizes(like.sym_sizes().begin(), like.sym_sizes().end());
  sizes.back() = rows.sym_size(1);
  return rows.view_symint(sizes);
}

// The aux buffer is GELU's input, or ReLU's mask if the engine ran, and otherwise empty.
Pair forwardOnRows(const Tensor& x, const Tensor& weight, const Tensor& bias, Activation activation,
                   bool saves) {
  const auto unfused = [&]() -> Pair {
    Tensor y = bias.defined() ? at::addmm(bias, x, weight.t()) : at::mm(x, weight.t());
    if (activation == Activation::Gelu) return {at::gelu(y, "tanh"), y};
    return {activation == Activation::Relu ? y.relu_() : y, saves ? y.new_empty({0}, at::kByte) : Tensor()};
  };
  // addmm already adds a bias inside the product.
  Engine* engine = activation == Activation::None ? nullptr : engineFor(x, weight);
  if (engine == nullptr || (saves && activation == Activation::Gelu && weight.size(0) % kAuxElements != 0))
    return unfused();
  Gemm gemm = productOf(Gemm::Kind::Forward, activation, x, weight.t());
  if (bias.defined()) gemm.bias = bias.contiguous();
  if (saves) {
    const bool mask = activation == Activation::Relu;
    gemm.ldAux = mask ? ceilDiv(gemm.m, kMaskBits) * kMaskBits : gemm.m;
    gemm.aux = mask ? x.new_empty({gemm.n, gemm.ldAux / 8}, at::kByte) : x.new_empty({gemm.n, gemm.m});
  }
  return ranFused(*engine, gemm) ? Pair{gemm.d, gemm.aux} : unfused();
}

Pair forward(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& given,
             std::string_view name, bool saves) {
  const Tensor bias = given.value_or(Tensor());
  if (input.dim() == 0 || weight.dim() != 2 || input.sym_size(-1) != weight.sym_size(1) ||
      (bias.defined() && (bias.dim() != 1 || bias.sym_size(0) != weight.sym_size(0))))
    refuse("fused_linear got an input ", input.sym_sizes(), ", a weight ", weight.sym_sizes(), " and a bias ",
           bias.defined() ? text(bias.sym_sizes()) : "None", ". Pass [..., in], [out, in] and [out].");
  if (bias.defined() && (bias.dtype() != weight.dtype() || bias.device() != weight.device()))
    refuse(
        "fused_linear got a bias of another dtype or device than its weight's. Convert it with .to(weight).");
  const auto [y, aux] = forwardOnRows(matrixOf(input), weight, bias, activationNamed(name), saves);
  return {withLeadingDims(y, input), aux};
}

// The gradient before the activation that made this layer's input, and its sum over the rows, which is the
// gradient of the earlier layer's bias. `saved` is ReLU's output or GELU's input.
Pair inputGradient(const Tensor& gradient, const Tensor& weight, const Tensor& saved,
                   const std::optional<Tensor>& mask, std::string_view name) {
  const Activation activation = activationNamed(name);
  if (activation == Activation::None || gradient.dim() != 2 || weight.dim() != 2 ||
      gradient.size(1) != weight.size(0) ||
      saved.sizes() != at::IntArrayRef{gradient.size(0), weight.size(1)})
    refuse("fused_linear_input_gradient needs an activation. Pass it [rows, out], [out, in] and [rows, in].");
  const bool relu = activation == Activation::Relu;
  const auto unfused = [&]() -> Pair {
    const Tensor product = at::mm(gradient, weight);
    const Tensor result =
        relu ? at::threshold_backward(product, saved, 0) : at::gelu_backward(product, saved, "tanh");
    return {result, result.sum(0)};
  };
  Engine* engine = engineFor(gradient, weight);
  const int64_t width = weight.size(1), bits = ceilDiv(width, kMaskBits) * kMaskBits;
  const bool hasAux =
      relu ? mask && mask->defined() && mask->sizes() == at::IntArrayRef{saved.size(0), bits / 8}
           : width % kAuxElements == 0 && saved.dtype() == weight.dtype();
  if (engine == nullptr || !hasAux) return unfused();
  Gemm gemm = productOf(Gemm::Kind::InputGradient, activation, gradient, weight);
  gemm.aux = (relu ? *mask : saved).contiguous();
  gemm.ldAux = relu ? bits : width;
  gemm.bias = gradient.new_empty({width});
  return ranFused(*engine, gemm) ? Pair{gemm.d, gemm.bias} : unfused();
}

Pair weightGradient(const Tensor& gradient, const Tensor& input) {
  if (gradient.dim() != 2 || input.dim() != 2 || gradient.sym_size(0) != input.sym_size(0))
    refuse("fused_linear_weight_gradient needs two matrices. Pass it [rows, out] and [rows, in].");
  const auto unfused = [&]() -> Pair { return {at::mm(gradient.t(), input), gradient.sum(0)}; };
  Engine* engine = engineFor(gradient, input);
  if (engine == nullptr) return unfused();
  Gemm gemm = productOf(Gemm::Kind::WeightGradient, Activation::None, gradient.t(), input);
  gemm.bias = gradient.new_empty({gemm.n});
  return ranFused(*engine, gemm) ? Pair{gemm.d, gemm.bias} : unfused();
}

Tensor linearOnly(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                  std::string_view name) {
  return std::get<0>(forward(input, weight, bias, name, false));
}

Pair linearAndAux(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                  std::string_view name) {
  return forward(input, weight, bias, name, true);
}

}  // namespace

Activation activationNamed(std::string_view name) {
  if (name == "none") return Activation::None;
  if (name == "relu") return Activation::Relu;
  if (name == "gelu_tanh") return Activation::Gelu;
  refuse("fused_linear has no activation '", name, "'. Use 'none', 'relu' or 'gelu_tanh'.");
}

uint32_t alignmentOf(const at::Tensor& tensor) {
  const auto address = tensor.defined() ? reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) : 0;
  return 1U << std::countr_zero(address | 256U);
}

std::vector<int64_t> Gemm::key() const {
  std::vector<int64_t> words{m, n, k, transposeA, transposeB, lda, ldb, ldd, ldAux};
  words.insert(words.end(), {static_cast<int64_t>(kind), static_cast<int64_t>(activation),
                             static_cast<int64_t>(d.scalar_type()), d.get_device()});
  if (d.is_cuda() && d.scalar_type() == at::kFloat) words.push_back(allowsTf32());
  words.push_back(static_cast<int64_t>(reductionFor(d.scalar_type())));
  for (const Tensor* tensor : {&a, &b, &d, &bias, &aux})
    words.push_back(tensor->defined() ? alignmentOf(*tensor) : 0);
  return words;
}

at::CuBLASReductionOption reductionFor(at::ScalarType dtype) {
  if (dtype == at::kHalf) return at::globalContext().allowFP16ReductionCuBLAS();
  if (dtype == at::kBFloat16) return at::globalContext().allowBF16ReductionCuBLAS();
  return at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK;
}

bool allowsTf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

void setEngine(c10::DeviceType device, Engine* engine) { engines.at(static_cast<size_t>(device)) = engine; }

TORCH_LIBRARY_FRAGMENT(shardwright, m) {
  m.def("fused_linear(Tensor input, Tensor weight, Tensor? bias=None, str activation='none') -> Tensor");
  m.def(
      "fused_linear_forward(Tensor input, Tensor weight, Tensor? bias, str activation) -> (Tensor, Tensor)");
  m.def(
      "fused_linear_input_gradient(Tensor gradient, Tensor weight, Tensor saved, Tensor? mask, str "
      "activation) "
      "-> (Tensor, Tensor)");
  m.def("fused_linear_weight_gradient(Tensor gradient, Tensor input) -> (Tensor, Tensor)");
  for (const c10::DispatchKey key : {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Meta}) {
    m.impl("fused_linear", key, linearOnly);
    m.impl("fused_linear_forward", key, linearAndAux);
    m.impl("fused_linear_input_gradient", key, inputGradient);
    m.impl("fused_linear_weight_gradient", key, weightGradient);
  }
}

}  // namespace shardwright::fused
