// cuBLASLt's matrix product and its epilogues, as its header describes them. Matrices are column-major.
#include <cublasLt.h>

#include <cmath>
#include <cstring>
#include <map>
#include <vector>

#include "tests/simgpu/device/api.h"
#include "tests/simgpu/device/numbers.h"

namespace simgpu::cublaslt {
namespace {

struct Matrix {
  cudaDataType type;
  size_t rows, columns, leading;

  size_t itemBytes() const { return type == CUDA_R_32F ? 4 : 2; }
  size_t bytes() const { return rows * columns == 0 ? 0 : ((columns - 1) * leading + rows) * itemBytes(); }

  float load(const void* data, size_t row, size_t column = 0) const {
    const size_t k = row + column * leading;
    if (type == CUDA_R_32F) return static_cast<const float*>(data)[k];
    return type == CUDA_R_16F ? float(static_cast<const Half*>(data)[k])
                              : float(static_cast<const BFloat16*>(data)[k]);
  }

  void store(void* data, float value, size_t row, size_t column = 0) const {
    const size_t k = row + column * leading;
    if (type == CUDA_R_32F) static_cast<float*>(data)[k] = value;
    if (type == CUDA_R_16F) static_cast<Half*>(data)[k] = Half(value);
    if (type == CUDA_R_16BF) static_cast<BFloat16*>(data)[k] = BFloat16(value);
  }

  /// op(matrix), without gaps.
  std::vector<float> packed(const void* data, bool transposed) const {
    std::vector<float> values(rows * columns);
    for (size_t column = 0; column < columns; ++column)
      for (size_t row = 0; row < rows; ++row)
        values[transposed ? column + row * columns : row + column * rows] = load(data, row, column);
    return values;
  }
};

struct Attributes {
  std::map<int, uint64_t> values;

  uint64_t operator[](int which) const { return values.contains(which) ? values.at(which) : 0; }
  cublasStatus_t set(int which, const void* value, size_t bytes, size_t expected) {
    if (bytes != expected) return CUBLAS_STATUS_INVALID_VALUE;
    std::memcpy(&(values[which] = 0), value, bytes);
    return CUBLAS_STATUS_SUCCESS;
  }
};

template <class Ours, class Opaque>
Ours& behind(Opaque* handle) {
  return *reinterpret_cast<Ours*>(handle);
}

template <class Opaque, class Ours>
cublasStatus_t create(Opaque** handle, Ours ours) {
  *handle = reinterpret_cast<Opaque*>(new Ours(std::move(ours)));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Ours, class Opaque>
cublasStatus_t destroy(Opaque* handle) {
  delete &behind<Ours>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

constexpr float kGeluScale = 0.7978845608F, kGeluCube = 0.044715F;

float gelu(float x) { return x / 2 * (1 + std::tanh(kGeluScale * (x + kGeluCube * x * x * x))); }

float geluSlope(float x) {
  const float t = std::tanh(kGeluScale * (x + kGeluCube * x * x * x));
  return (1 + t) / 2 + x / 2 * (1 - t * t) * kGeluScale * (1 + 3 * kGeluCube * x * x);
}

struct Product {
  Product(cublasLtMatmulDesc_t description, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
          cublasLtMatrixLayout_t d)
      : given(behind<Attributes>(description)),
        a(behind<Matrix>(a)),
        b(behind<Matrix>(b)),
        d(behind<Matrix>(d)) {}

  const Attributes given;
  const Matrix a, b, d;
  const bool transposeA = given[CUBLASLT_MATMUL_DESC_TRANSA], transposeB = given[CUBLASLT_MATMUL_DESC_TRANSB];
  const size_t m = d.rows, n = d.columns, k = transposeA ? a.rows : a.columns;
  // Each bit of an epilogue names one step.
  const uint64_t steps = given[CUBLASLT_MATMUL_DESC_EPILOGUE];
  const bool relu = steps & 2, addsBias = steps & 4, reluSlope = steps & 8, sumsResult = steps & 16,
             appliesGelu = steps & 32, takesGeluSlope = steps & 64, hasAux = steps & 128, sumsA = steps & 256,
             sumsB = steps & 512, auxIsMask = relu || reluSlope;
  const Matrix aux{d.type, m, n, given[CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD]};
  void* const biasAddress = pointerTo(given[CUBLASLT_MATMUL_DESC_BIAS_POINTER]);
  void* const auxAddress = pointerTo(given[CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER]);

  cublasStatus_t validate() const {
    const bool fits = (transposeA ? a.columns : a.rows) == m && (transposeB ? b.columns : b.rows) == k &&
                      (transposeB ? b.rows : b.columns) == n && a.leading >= a.rows && b.leading >= b.rows &&
                      d.leading >= m &&
                      (!hasAux || (aux.leading >= m && aux.leading % (auxIsMask ? 128 : 8) == 0));
    return !fits ? CUBLAS_STATUS_INVALID_VALUE : sumsA ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
  }

  std::vector<Access> epilogueAccesses() const {
    std::vector<Access> accesses;
    if (addsBias || sumsResult || sumsB)
      accesses.push_back({biasAddress, (sumsB ? n : m) * d.itemBytes(), !addsBias});
    if (hasAux)
      accesses.push_back({auxAddress, auxIsMask ? aux.leading * n / 8 : aux.bytes(), relu || appliesGelu});
    return accesses;
  }

  float finish(float x, size_t row, size_t column) const {
    void* const saved = hostAddress(auxAddress);
    if (addsBias) x += d.load(hostAddress(biasAddress), row);
    if (hasAux && auxIsMask) {
      uint8_t& bits = static_cast<uint8_t*>(saved)[(row + column * aux.leading) / 8];
      const int bit = 1 << row % 8;
      if (reluSlope) return bits & bit ? x : 0;
      bits = x > 0 ? bits | bit : bits & ~bit;
    }
    if (takesGeluSlope) return x * geluSlope(aux.load(saved, row, column));
    if (appliesGelu && hasAux) aux.store(saved, x, row, column);
    return appliesGelu ? gelu(x) : relu && x < 0 ? 0 : x;
  }

  void run(float alpha, const void* dataA, const void* dataB, void* dataD) const {
    const std::vector<float> left = a.packed(dataA, transposeA), right = b.packed(dataB, transposeB);
    std::vector<float> sums(sumsB ? n : m);
    for (size_t column = 0; column < n; ++column) {
      std::vector<float> result(m);
      for (size_t inner = 0; inner < k; ++inner) {
        const float factor = right[inner + column * k];
        for (size_t row = 0; row < m; ++row) result[row] += left[row + inner * m] * factor;
        if (sumsB) sums[column] += factor;
      }
      for (size_t row = 0; row < m; ++row) {
        const float value = finish(alpha * result[row], row, column);
        d.store(dataD, value, row, column);
        if (sumsResult) sums[row] += value;
      }
    }
    for (size_t at = 0; (sumsB || sumsResult) && at < sums.size(); ++at)
      d.store(hostAddress(biasAddress), sums[at], at);
  }
};

void multiply(const Product& product, float alpha, const void* a, const void* b, void* d,
              cudaStream_t stream) {
  std::vector<Access> accesses = product.epilogueAccesses();
  accesses.push_back({a, product.a.bytes(), false});
  accesses.push_back({b, product.b.bytes(), false});
  accesses.push_back({d, product.d.bytes(), true});
  launch(stream, "cublasLtMatmul", accesses);
  count("kernel.cublasLtMatmul");
  addNode(stream, [=](cudaStream_t on) { multiply(product, alpha, a, b, d, on); });
  product.run(alpha, hostAddress(a), hostAddress(b), hostAddress(d));
}

}  // namespace

extern "C" {

const char* cublasLtGetStatusString(cublasStatus_t) { return "refused by simgpu"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle, 0); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy<int>(handle); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* description, cublasComputeType_t,
                                        cudaDataType_t scale) {
  return scale == CUDA_R_32F ? create(description, Attributes{}) : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
  return destroy<Attributes>(description);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description,
                                              cublasLtMatmulDescAttributes_t which, const void* value,
                                              size_t bytes) {
  switch (which) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
    case CUBLASLT_MATMUL_DESC_TRANSB:
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
      return behind<Attributes>(description).set(which, value, bytes, 4);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER:
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD:
      return behind<Attributes>(description).set(which, value, bytes, 8);
    default:
      return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  if (type != CUDA_R_32F && type != CUDA_R_16F && type != CUDA_R_16BF) return CUBLAS_STATUS_NOT_SUPPORTED;
  return create(layout, Matrix{type, rows, columns, static_cast<size_t>(leading)});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy<Matrix>(layout); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wishes) {
  return create(wishes, Attributes{});
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes) {
  return destroy<Attributes>(wishes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t wishes,
                                                    cublasLtMatmulPreferenceAttributes_t which,
                                                    const void* value, size_t bytes) {
  const bool wide =
      which == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES || which == CUBLASLT_MATMUL_PREF_IMPL_MASK;
  return behind<Attributes>(wishes).set(which, value, bytes, wide ? 8 : 4);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t wishes, int,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  const cublasStatus_t status = Product(description, a, b, d).validate();
  results[0] = {};
  *found = status == CUBLAS_STATUS_SUCCESS;
  count("cublaslt.heuristic");
  const auto& wished = behind<Attributes>(wishes).values;
  const auto mask = wished.find(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK);
  count("cublaslt.reduction_mask." +
        std::to_string(mask != wished.end() ? mask->second : uint64_t{CUBLASLT_REDUCTION_SCHEME_MASK}));
  if (!*found) count("cublaslt.refused");
  return status;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t description, const void* alpha,
                              const void* dataA, cublasLtMatrixLayout_t a, const void* dataB,
                              cublasLtMatrixLayout_t b, const void* beta, const void*, cublasLtMatrixLayout_t,
                              void* dataD, cublasLtMatrixLayout_t d, const cublasLtMatmulAlgo_t*, void*,
                              size_t, cudaStream_t stream) {
  const Product product(description, a, b, d);
  if (const cublasStatus_t status = product.validate()) return status;
  if (*static_cast<const float*>(beta) != 0) return CUBLAS_STATUS_NOT_SUPPORTED;
  try {
    multiply(product, *static_cast<const float*>(alpha), dataA, dataB, dataD, stream);
  } catch (const Error&) {
    return CUBLAS_STATUS_EXECUTION_FAILED;
  }
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
}  // namespace simgpu::cublaslt
