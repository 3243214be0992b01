// The engine for CUDA: cuBLASLt, with one set of descriptors and one algorithm kept for each shape.
#include <c10/cuda/CUDAStream.h>
#include <cublasLt.h>

#include <map>

#include "ops/fused/linear.h"

namespace shardwright::fused {
namespace {

constexpr size_t kWorkspaceBytes = size_t{32} << 20, kMaxPrepared = 1024;

void checkLt(cublasStatus_t status) {
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS,
              "[shardwright] cuBLASLt failed: ", cublasLtGetStatusString(status),
              ". Compile with fuse_epilogue=False, or call F.linear, to do without it.");
}

template <class Opaque>
using Owned = std::unique_ptr<Opaque, cublasStatus_t (*)(Opaque*)>;

template <class Opaque, class Create, class... Arguments>
Owned<Opaque> created(cublasStatus_t (*destroy)(Opaque*), Create create, Arguments... arguments) {
  Opaque* made = nullptr;
  checkLt(create(&made, arguments...));
  return {made, destroy};
}

cublasLtEpilogue_t epilogueOf(const Gemm& gemm) {
  const bool relu = gemm.activation == Activation::Relu;
  if (gemm.kind == Gemm::Kind::WeightGradient) return CUBLASLT_EPILOGUE_BGRADB;
  if (gemm.kind == Gemm::Kind::InputGradient)
    return relu ? CUBLASLT_EPILOGUE_DRELU_BGRAD : CUBLASLT_EPILOGUE_DGELU_BGRAD;
  if (gemm.aux.defined() && gemm.bias.defined())
    return relu ? CUBLASLT_EPILOGUE_RELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX_BIAS;
  if (gemm.aux.defined()) return relu ? CUBLASLT_EPILOGUE_RELU_AUX : CUBLASLT_EPILOGUE_GELU_AUX;
  if (gemm.bias.defined()) return relu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_GELU_BIAS;
  return relu ? CUBLASLT_EPILOGUE_RELU : CUBLASLT_EPILOGUE_GELU;
}

cudaDataType_t dataTypeOf(const Gemm& gemm) {
  const at::ScalarType dtype = gemm.d.scalar_type();
  return dtype == at::kHalf ? CUDA_R_16F : dtype == at::kBFloat16 ? CUDA_R_16BF : CUDA_R_32F;
}

// `rows` and `columns` are those of op(matrix).
Owned<cublasLtMatrixLayoutOpaque_t> matrixOf(const Gemm& gemm, int64_t rows, int64_t columns, bool transposed,
                                             int64_t leading) {
  if (transposed) std::swap(rows, columns);
  return created(cublasLtMatrixLayoutDestroy, cublasLtMatrixLayoutCreate, dataTypeOf(gemm), rows, columns,
                 leading);
}

class Prepared {
 public:
  Prepared(cublasLtHandle_t handle, const Gemm& gemm)
      : operation_(created(cublasLtMatmulDescDestroy, cublasLtMatmulDescCreate,
                           dataTypeOf(gemm) == CUDA_R_32F && allowsTf32() ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                          : CUBLAS_COMPUTE_32F,
                           CUDA_R_32F)),
        a_(matrixOf(gemm, gemm.m, gemm.k, gemm.transposeA, gemm.lda)),
        b_(matrixOf(gemm, gemm.k, gemm.n, gemm.transposeB, gemm.ldb)),
        d_(matrixOf(gemm, gemm.m, gemm.n, false, gemm.ldd)) {
    set(CUBLASLT_MATMUL_DESC_TRANSA, gemm.transposeA ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, gemm.transposeB ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogueOf(gemm));
    if (gemm.aux.defined()) set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, gemm.ldAux);
    // The heuristic reads the alignment of the bias and the aux buffer from their addresses.
    point(gemm);

    const auto wishes = created(cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreferenceCreate);
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      checkLt(cublasLtMatmulPreferenceSetAttribute(wishes.get(), attribute, &value, sizeof(value)));
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignmentOf(gemm.a));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignmentOf(gemm.b));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignmentOf(gemm.d));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignmentOf(gemm.d));
    // Unless told otherwise, it may keep partial sums in the output's dtype.
    using Reduction = at::CuBLASReductionOption;
    if (const Reduction allowed = reductionFor(gemm.d.scalar_type());
        allowed != Reduction::AllowReducedPrecisionWithSplitK)
      wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{allowed == Reduction::DisallowReducedPrecisionAllowSplitK
                        ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
                        : CUBLASLT_REDUCTION_SCHEME_NONE});
    int count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle, operation_.get(), a_.get(), b_.get(), d_.get(), d_.get(), wishes.get(), 1, &choice_, &count);
    found_ = status == CUBLAS_STATUS_SUCCESS && count > 0;
  }

  bool run(cublasLtHandle_t handle, const Gemm& gemm) {
    if (!found_) return false;
    point(gemm);
    const at::Tensor workspace = gemm.d.new_empty({static_cast<int64_t>(choice_.workspaceSize)}, at::kByte);
    const float one = 1, zero = 0;
    const cublasStatus_t status = cublasLtMatmul(
        handle, operation_.get(), &one, gemm.a.const_data_ptr(), a_.get(), gemm.b.const_data_ptr(), b_.get(),
        &zero, gemm.d.data_ptr(), d_.get(), gemm.d.data_ptr(), d_.get(), &choice_.algo, workspace.data_ptr(),
        choice_.workspaceSize, c10::cuda::getCurrentCUDAStream());
    found_ = status != CUBLAS_STATUS_NOT_SUPPORTED;
    if (found_) checkLt(status);
    return found_;
  }

 private:
  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    checkLt(cublasLtMatmulDescSetAttribute(operation_.get(), attribute, static_cast<const void*>(&value),
                                           sizeof(Value)));
  }

  void point(const Gemm& gemm) {
    if (gemm.bias.defined()) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias.const_data_ptr());
    if (gemm.aux.defined()) set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, gemm.aux.const_data_ptr());
  }

  Owned<cublasLtMatmulDescOpaque_t> operation_;
  Owned<cublasLtMatrixLayoutOpaque_t> a_, b_, d_;
  cublasLtMatmulHeuristicResult_t choice_{};
  bool found_ = false;
};

class LtEngine final : public Engine {
 public:
  bool run(const Gemm& gemm) override {
    const at::ScalarType dtype = gemm.d.scalar_type();
    if (dtype != at::kFloat && dtype != at::kHalf && dtype != at::kBFloat16) return false;
    // Descriptors hold the addresses of the call in hand, so each thread has its own. The handles stay until
    // the process ends, when the driver may be gone.
    thread_local std::map<std::vector<int64_t>, Prepared> prepared;
    thread_local std::map<int64_t, cublasLtHandle_t> handles;
    cublasLtHandle_t& handle = handles[gemm.d.get_device()];
    if (handle == nullptr) checkLt(cublasLtCreate(&handle));
    if (prepared.size() >= kMaxPrepared) prepared.clear();
    return prepared.try_emplace(gemm.key(), handle, gemm).first->second.run(handle, gemm);
  }
};

const bool ltInstalled = (setEngine(at::kCUDA, new LtEngine), true);

}  // namespace
}  // namespace shardwright::fused
