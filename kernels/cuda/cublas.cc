#include "kernels/cuda/cublas.h"

#include <cublas_v2.h>

#include <algorithm>
#include <stdexcept>

#include "kernels/cuda/shared_library.h"

namespace kvrelay::cuda {
namespace {

constexpr int64_t kWorkspaceBytes = 32 << 20;  // what Hopper wants

// The header overloads this name for C++.
using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void*, const void*, cudaDataType, int, const void*,
                              cudaDataType, int, const void*, void*, cudaDataType, int,
                              cublasComputeType_t, cublasGemmAlgo_t);

struct CublasLibrary {
  static const CublasLibrary& Get() {
    static const CublasLibrary library;
    return library;
  }

  const SharedLibrary file{"libcublas.so." + std::to_string(CUBLAS_VER_MAJOR), "cublasCreate_v2"};
  KVRELAY_IMPORT(get_property, cublasGetProperty);
  KVRELAY_IMPORT(create, cublasCreate_v2);
  KVRELAY_IMPORT(destroy, cublasDestroy_v2);
  KVRELAY_IMPORT(set_stream, cublasSetStream_v2);
  KVRELAY_IMPORT(set_workspace, cublasSetWorkspace_v2);
  KVRELAY_IMPORT(set_math_mode, cublasSetMathMode);
  GemmEx* const gemm = file.Find<GemmEx>("cublasGemmEx");
};

void CheckCublas(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLAS failed to ") + what + ", with status " +
                           std::to_string(status));
}

cudaDataType CublasTypeOf(DType dtype) {
  if (dtype == DType::kF32) return CUDA_R_32F;
  return dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_16BF;
}

}  // namespace

std::string Cublas::Version() {
  std::string version;
  for (const libraryPropertyType part : {MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL}) {
    int number = 0;
    CheckCublas(CublasLibrary::Get().get_property(part, &number), "tell its version");
    version += (version.empty() ? "" : ".") + std::to_string(number);
  }
  return version;
}

Cublas::Cublas(const Stream& stream)
    : stream_(stream), workspace_(Memory::OnDevice(kWorkspaceBytes, stream)) {
  const CublasLibrary& library = CublasLibrary::Get();
  CheckCublas(library.create(&handle_), "start");
  // In this order, since setting the stream discards the workspace.
  CheckCublas(library.set_stream(handle_, stream.get()), "set its stream");
  CheckCublas(library.set_workspace(handle_, workspace_.data(), kWorkspaceBytes),
              "set its workspace");
  CheckCublas(library.set_math_mode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
              "set its precision");
}

Cublas::~Cublas() { CublasLibrary::Get().destroy(handle_); }

void Cublas::Multiply(Rows x, Rows weights, int depth, bool adds, Rows out) const {
  const cudaDataType type = CublasTypeOf(x.dtype);
  const float one = 1, kept = adds ? 1 : 0;
  stream_.Bind();
  // cuBLAS is column-major, so it is asked for the transpose: weights · xᵀ.
  CheckCublas(CublasLibrary::Get().gemm(
                  handle_, CUBLAS_OP_T, CUBLAS_OP_N, out.num_cols, out.num_rows, depth, &one,
                  weights.data, type, static_cast<int>(weights.stride), x.data, type,
                  static_cast<int>(x.stride), &kept, out.data, CublasTypeOf(out.dtype),
                  static_cast<int>(std::max<int64_t>(out.stride, out.num_cols)), CUBLAS_COMPUTE_32F,
                  CUBLAS_GEMM_DEFAULT),
              "multiply");
}

}  // namespace kvrelay::cuda
