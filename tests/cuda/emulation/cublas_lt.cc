// The part of cuBLASLt that kvrelay uses: products of E4M3 matrices, under the rules that NVIDIA
// documents for FP8. Where the library would only find no algorithm, which kvrelay takes in its
// stride, breaking a rule is fatal here. The product is the column-major definition, literally.
#include <cublasLt.h>
#include <cuda_fp8.h>

#include <cstring>
#include <vector>

#include "tests/cuda/emulation/device.h"

struct cublasLtContext {  // NOLINT(readability-identifier-naming)
  int device = kvrelay::emulation::CurrentDevice();
};

namespace kvrelay::emulation {
namespace {

// What the opaque descriptors hold here.
struct LtLayout {
  cudaDataType type;
  int64_t num_rows;
  int64_t num_cols;
  int64_t leading;

  bool operator==(const LtLayout&) const = default;
  int64_t element_bytes() const { return type == CUDA_R_32F ? 4 : 1; }
  int64_t size() const { return leading * (num_cols - 1) + num_rows; }
};
struct LtOperation {
  cublasComputeType_t compute;
  cudaDataType scale_type;
  int32_t transposes_a = CUBLAS_OP_N;
};
struct LtPreference {
  uint64_t workspace_bytes = 0;
};
// It is good only for the sizes that it was found for.
struct LtAlgorithm {
  int64_t m;
  int64_t n;
  int64_t k;
  uint64_t workspace_bytes;
};

template <typename State, typename Opaque>
State& StateOf(Opaque* descriptor) {
  return *reinterpret_cast<State*>(descriptor);
}

template <typename State, typename Opaque>
cublasStatus_t CreateDescriptor(Opaque** descriptor, const State& state) {
  *descriptor = reinterpret_cast<Opaque*>(new State(state));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename State, typename Opaque>
cublasStatus_t DestroyDescriptor(Opaque* descriptor) {
  delete &StateOf<State>(descriptor);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t SetAttribute(T& attribute, const void* value, size_t size_bytes) {
  if (size_bytes != sizeof attribute) Fail("an attribute of cuBLASLt has the wrong size");
  std::memcpy(&attribute, value, size_bytes);
  return CUBLAS_STATUS_SUCCESS;
}

struct LtProblem {
  LtProblem(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation_descriptor,
            cublasLtMatrixLayout_t a_layout, cublasLtMatrixLayout_t b_layout,
            cublasLtMatrixLayout_t c_layout, cublasLtMatrixLayout_t d_layout)
      : a(StateOf<LtLayout>(a_layout)),
        b(StateOf<LtLayout>(b_layout)),
        d(StateOf<LtLayout>(d_layout)) {
    const auto& operation = StateOf<LtOperation>(operation_descriptor);
    if (handle->device != CurrentDevice()) Fail("cuBLASLt's handle is another device's");
    if (HasFault("ampere")) Fail("FP8 products need sm_89");
    if (operation.transposes_a != CUBLAS_OP_T) Fail("an FP8 product must transpose A, and not B");
    if (operation.compute != CUBLAS_COMPUTE_32F || operation.scale_type != CUDA_R_32F) {
      Fail("an FP8 product must compute and scale in f32");
    }
    if (a.type != CUDA_R_8F_E4M3 || b.type != CUDA_R_8F_E4M3 || d.type != CUDA_R_32F ||
        StateOf<LtLayout>(c_layout) != d) {
      Fail("cuBLASLt was given types that are not emulated");
    }
    if (a.num_rows != b.num_rows || a.num_cols != d.num_rows || b.num_cols != d.num_cols) {
      Fail("the shapes of an FP8 product do not match");
    }
    for (const LtLayout& layout : {a, b, d}) {
      if (layout.leading < layout.num_rows) Fail("a leading dimension is too small");
      if (layout.num_rows * layout.element_bytes() % 16 != 0 ||
          layout.leading * layout.element_bytes() % 16 != 0) {
        Fail("the columns of an FP8 product's matrices must be multiples of 16 bytes");
      }
    }
  }

  LtLayout a;
  LtLayout b;
  LtLayout d;
};

// An algorithm may assume this alignment, unless the preference that it was found with said less.
void RequireAligned(const void* data, int64_t size_bytes, const char* name) {
  RequireDeviceMemory(data, size_bytes, name);
  if (reinterpret_cast<uintptr_t>(data) % 256 != 0) Fail(std::string(name) + " is misaligned");
}

std::vector<float> Fp8Values(const void* data, int64_t count) {
  const auto* const codes = static_cast<const __nv_fp8_e4m3*>(data);
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(codes[i]);
  return values;
}

}  // namespace
}  // namespace kvrelay::emulation

using namespace kvrelay::emulation;  // NOLINT(google-build-using-namespace)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  if (HasFault("no_cublas_lt")) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = new cublasLtContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t num_rows, uint64_t num_cols, int64_t leading) {
  return CreateDescriptor(layout, LtLayout{type, static_cast<int64_t>(num_rows),
                                           static_cast<int64_t>(num_cols), leading});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return DestroyDescriptor<LtLayout>(layout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale_type) {
  return CreateDescriptor(operation, LtOperation{compute, scale_type});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size_bytes) {
  if (attribute != CUBLASLT_MATMUL_DESC_TRANSA) Fail("an attribute that is not emulated");
  return SetAttribute(StateOf<LtOperation>(operation).transposes_a, value, size_bytes);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return DestroyDescriptor<LtOperation>(operation);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return CreateDescriptor(preference, LtPreference{});
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t size_bytes) {
  if (attribute != CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) {
    Fail("a preference that is not emulated");
  }
  return SetAttribute(StateOf<LtPreference>(preference).workspace_bytes, value, size_bytes);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return DestroyDescriptor<LtPreference>(preference);
}

// The algorithm takes all the workspace that it is offered.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int max_count,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* count) {
  const LtProblem problem(handle, operation, a, b, c, d);
  if (max_count <= 0) return CUBLAS_STATUS_INVALID_VALUE;
  *count = 0;
  if (HasFault("no_narrow_fp8") && problem.d.num_rows < 64) return CUBLAS_STATUS_NOT_SUPPORTED;
  const LtAlgorithm algorithm{problem.d.num_rows, problem.d.num_cols, problem.a.num_rows,
                              StateOf<LtPreference>(preference).workspace_bytes};
  results[(*count)++] = {.workspaceSize = algorithm.workspace_bytes,
                         .state = CUBLAS_STATUS_SUCCESS};
  static_assert(sizeof algorithm <= sizeof results->algo);
  std::memcpy(&results->algo, &algorithm, sizeof algorithm);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a_data, cublasLtMatrixLayout_t a,
                              const void* b_data, cublasLtMatrixLayout_t b, const void* beta,
                              const void* c_data, cublasLtMatrixLayout_t c, void* d_data,
                              cublasLtMatrixLayout_t d, const cublasLtMatmulAlgo_t* algorithm,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  const LtProblem problem(handle, operation, a, b, c, d);
  const int64_t m = problem.d.num_rows, n = problem.d.num_cols, k = problem.a.num_rows;
  LtAlgorithm found{};
  if (algorithm != nullptr) std::memcpy(&found, algorithm, sizeof found);
  if (found.m != m || found.n != n || found.k != k) Fail("the algorithm is for other sizes");
  if (workspace_bytes < found.workspace_bytes) Fail("the algorithm needs more workspace");
  RequireAligned(workspace, static_cast<int64_t>(workspace_bytes), "cuBLASLt's workspace");
  RequireAligned(a_data, problem.a.size(), "A");
  RequireAligned(b_data, problem.b.size(), "B");
  RequireAligned(c_data, problem.d.size() * problem.d.element_bytes(), "C");
  RequireAligned(d_data, problem.d.size() * problem.d.element_bytes(), "D");

  const float scale = (HasFault("wrong_fp8") ? -1.0F : 1.0F) * *static_cast<const float*>(alpha);
  const float kept = *static_cast<const float*>(beta);
  Enqueue(stream, [=] {
    ++counts.num_fp8_products;
    const std::vector<float> left = Fp8Values(a_data, problem.a.size());
    const std::vector<float> right = Fp8Values(b_data, problem.b.size());
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t i = 0; i < m; ++i) {
        float sum = 0;
        for (int64_t p = 0; p < k; ++p) {
          sum += left[p + i * problem.a.leading] * right[p + j * problem.b.leading];
        }
        const int64_t index = i + j * problem.d.leading;
        const float old = kept == 0 ? 0 : kept * static_cast<const float*>(c_data)[index];
        static_cast<float*>(d_data)[index] = scale * sum + old;
      }
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
