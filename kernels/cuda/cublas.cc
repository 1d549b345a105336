#include "kernels/cuda/cublas.h"

#include <cublas_v2.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace kvrelay::cuda {
namespace {

constexpr int64_t kWorkspaceBytes = 32 << 20;  // what Hopper wants

// The header overloads this name for C++.
using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void*, const void*, cudaDataType, int, const void*,
                              cudaDataType, int, const void*, void*, cudaDataType, int,
                              cublasComputeType_t, cublasGemmAlgo_t);

class Library {
 public:
  static const Library& Get() {
    static const Library library;
    return library;
  }

 private:
  static void* Open() {
    if (dlsym(RTLD_DEFAULT, "cublasCreate_v2") != nullptr) return RTLD_DEFAULT;
    const std::string name = "libcublas.so." + std::to_string(CUBLAS_VER_MAJOR);
    for (const std::string& path : {name, KVRELAY_CUDA_LIBRARY_DIR "/" + name}) {
      if (void* library = dlopen(path.c_str(), RTLD_NOW)) return library;
    }
    throw std::runtime_error("cannot load " + name + "; add its folder to LD_LIBRARY_PATH");
  }

  template <typename Function>
  Function* Find(const char* name) const {
    if (void* symbol = dlsym(library_, name)) return reinterpret_cast<Function*>(symbol);
    throw std::runtime_error(std::string("cuBLAS lacks ") + name);
  }

  void* const library_ = Open();

 public:
#define KVRELAY_FUNCTION(member, name) decltype(name)* const member = Find<decltype(name)>(#name)
  KVRELAY_FUNCTION(create, cublasCreate_v2);
  KVRELAY_FUNCTION(destroy, cublasDestroy_v2);
  KVRELAY_FUNCTION(set_stream, cublasSetStream_v2);
  KVRELAY_FUNCTION(set_workspace, cublasSetWorkspace_v2);
  KVRELAY_FUNCTION(set_math_mode, cublasSetMathMode);
#undef KVRELAY_FUNCTION
  GemmEx* const gemm = Find<GemmEx>("cublasGemmEx");
};

void Check(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLAS failed to ") + what + ", with status " +
                           std::to_string(status));
}

}  // namespace

Cublas::Cublas(const Stream& stream) : stream_(stream), workspace_(kWorkspaceBytes) {
  const Library& library = Library::Get();
  Check(library.create(&handle_), "start");
  // In this order, since setting the stream discards the workspace.
  Check(library.set_stream(handle_, stream.get()), "set its stream");
  Check(library.set_workspace(handle_, workspace_.data(), kWorkspaceBytes), "set its workspace");
  Check(library.set_math_mode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
        "set its precision");
}

Cublas::~Cublas() { Library::Get().destroy(handle_); }

void Cublas::Multiply(const void* x, const void* weights, DType dtype, int depth, bool adds,
                      Rows out) const {
  const cudaDataType type = dtype == DType::kF32   ? CUDA_R_32F
                            : dtype == DType::kF16 ? CUDA_R_16F
                                                   : CUDA_R_16BF;
  const float one = 1, kept = adds ? 1 : 0;
  stream_.Bind();
  // cuBLAS is column-major, so it is asked for the transpose: weights · xᵀ.
  Check(Library::Get().gemm(handle_, CUBLAS_OP_T, CUBLAS_OP_N, out.num_cols, out.num_rows, depth,
                            &one, weights, type, depth, x, type, depth, &kept, out.data, CUDA_R_32F,
                            static_cast<int>(std::max<int64_t>(out.stride, out.num_cols)),
                            CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
        "multiply");
}

}  // namespace kvrelay::cuda
