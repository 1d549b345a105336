// The part of cuBLAS that kvrelay uses. The product is the column-major definition, literally.
#include <cublas_v2.h>

#include <vector>

#include "kernels/dtype.h"
#include "tests/cuda/emulation/device.h"

struct cublasContext {  // NOLINT(readability-identifier-naming)
  cudaStream_t stream = nullptr;
  bool has_workspace = false;
  bool sums_in_full = false;
};

namespace {

using kvrelay::DType;
using kvrelay::emulation::Fail;

struct Operand {
  const void* data;
  cudaDataType type;
  int leading;
  int num_rows;  // as stored
  int num_cols;

  DType dtype() const {
    return type == CUDA_R_32F ? DType::kF32 : type == CUDA_R_16F ? DType::kF16 : DType::kBF16;
  }
  size_t size() const { return size_t{1} * leading * (num_cols - 1) + num_rows; }

  void Check(const char* name) const {
    if (leading < num_rows) Fail(std::string("the leading dimension of ") + name + " is too small");
    kvrelay::emulation::RequireDeviceMemory(data, size() * SizeOf(dtype()), name);
  }

  std::vector<float> Values() const {
    std::vector<float> values(size());
    Convert(data, dtype(), values.data(), DType::kF32, values.size());
    return values;
  }
};

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cublasStatus_t cublasGetProperty(libraryPropertyType type, int* value) {
  *value = type == MAJOR_VERSION ? CUBLAS_VER_MAJOR : 0;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  handle->has_workspace = false;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t size) {
  kvrelay::emulation::RequireDeviceMemory(workspace, size, "cuBLAS's workspace");
  handle->has_workspace = true;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->sums_in_full = (mode & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) != 0;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                            int m, int n, int k, const void* alpha, const void* a_data,
                            cudaDataType a_type, int lda, const void* b_data, cudaDataType b_type,
                            int ldb, const void* beta, void* c_data, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  if (!handle->has_workspace || !handle->sums_in_full)
    Fail("cuBLAS would allocate, or sum in 16 bits");
  if (a_type != b_type || (c_type != CUDA_R_32F && c_type != a_type) ||
      compute != CUBLAS_COMPUTE_32F)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  const bool transposes_a = op_a == CUBLAS_OP_T, transposes_b = op_b == CUBLAS_OP_T;
  const Operand a{a_data, a_type, lda, transposes_a ? k : m, transposes_a ? m : k};
  const Operand b{b_data, b_type, ldb, transposes_b ? n : k, transposes_b ? k : n};
  a.Check("A");
  b.Check("B");
  const Operand c{c_data, c_type, ldc, m, n};
  c.Check("C");

  const float sign = kvrelay::emulation::HasFault("wrong_products") ? -1 : 1;
  const float scale = sign * *static_cast<const float*>(alpha);
  const float kept = *static_cast<const float*>(beta);
  kvrelay::emulation::Enqueue(handle->stream, [=] {
    const std::vector<float> left = a.Values(), right = b.Values();
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t i = 0; i < m; ++i) {
        float sum = 0;
        for (int64_t p = 0; p < k; ++p) {
          sum += left[transposes_a ? p + i * lda : i + p * lda] *
                 right[transposes_b ? j + p * ldb : p + j * ldb];
        }
        void* const element = static_cast<std::byte*>(c_data) + (i + j * ldc) * SizeOf(c.dtype());
        float old = 0;
        if (kept != 0) Convert(element, c.dtype(), &old, DType::kF32, 1);
        const float result = scale * sum + kept * old;
        Convert(&result, DType::kF32, element, c.dtype(), 1);
      }
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
