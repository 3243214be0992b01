// Linear layers whose bias, activation and their gradients ride on the matrix product.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

namespace shardwright::fused {

/// GELU is the tanh form, which is the only one that cuBLASLt has.
enum class Activation : uint8_t { None, Relu, Gelu };

Activation activationNamed(std::string_view name);

/// D = op(A) op(B) and an epilogue, in cuBLASLt's terms: matrices are column-major and D is m by n.
struct Gemm {
  enum class Kind : uint8_t {
    Forward,         ///< Adds `bias` to each column, saves into `aux`, and applies the activation.
    InputGradient,   ///< Multiplies by the activation's slope at `aux`, and sums the columns into `bias`.
    WeightGradient,  ///< Sums op(B) over k into `bias`.
  };

  Kind kind = Kind::Forward;
  Activation activation = Activation::None;
  int64_t m = 0, n = 0, k = 0;
  bool transposeA = false, transposeB = false;
  /// Leading dims, in elements. For ReLU's aux buffer, which is a mask, in bits.
  int64_t lda = 0, ldb = 0, ldd = 0, ldAux = 0;
  /// `bias` and `aux` may be undefined.
  at::Tensor a, b, d, bias, aux;

  /// All that the choice of an algorithm depends on: everything but the addresses beyond their alignment.
  std::vector<int64_t> key() const;
};

/// The largest power of two, up to 256, that divides the tensor's address.
uint32_t alignmentOf(const at::Tensor& tensor);

/// Whether PyTorch lets float32 products on CUDA use TF32.
bool allowsTf32();
/// How PyTorch lets products of that dtype on CUDA add up their partial sums.
at::CuBLASReductionOption reductionFor(at::ScalarType dtype);

/// A vendor's library.
class Engine {
 public:
  virtual ~Engine() = default;
  /// Returns false, having done nothing, if it has no algorithm for this product.
  virtual bool run(const Gemm& gemm) = 0;
};

/// The engine must outlive its use; null removes it.
void setEngine(c10::DeviceType device, Engine* engine);

}  // namespace shardwright::fused
