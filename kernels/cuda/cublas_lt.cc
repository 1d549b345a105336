#include "kernels/cuda/cublas_lt.h"

#include <cublasLt.h>

#include <stdexcept>
#include <string>

#include "kernels/cuda/shared_library.h"

namespace kvrelay::cuda {
namespace {

struct LtLibrary {
  static const LtLibrary& Get() {
    static const LtLibrary library;
    return library;
  }

  const SharedLibrary file{"libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR), "cublasLtCreate"};
  KVRELAY_IMPORT(create, cublasLtCreate);
  KVRELAY_IMPORT(destroy, cublasLtDestroy);
  KVRELAY_IMPORT(create_operation, cublasLtMatmulDescCreate);
  KVRELAY_IMPORT(set_operation, cublasLtMatmulDescSetAttribute);
  KVRELAY_IMPORT(destroy_operation, cublasLtMatmulDescDestroy);
  KVRELAY_IMPORT(create_layout, cublasLtMatrixLayoutCreate);
  KVRELAY_IMPORT(destroy_layout, cublasLtMatrixLayoutDestroy);
  KVRELAY_IMPORT(create_preference, cublasLtMatmulPreferenceCreate);
  KVRELAY_IMPORT(set_preference, cublasLtMatmulPreferenceSetAttribute);
  KVRELAY_IMPORT(destroy_preference, cublasLtMatmulPreferenceDestroy);
  KVRELAY_IMPORT(find_algorithms, cublasLtMatmulAlgoGetHeuristic);
  KVRELAY_IMPORT(multiply, cublasLtMatmul);
};

void CheckLt(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLASLt failed to ") + what + ", with status " +
                           std::to_string(status));
}

// One of the library's descriptors, which are in host memory.
template <typename Opaque>
using Descriptor = std::unique_ptr<Opaque, cublasStatus_t (*)(Opaque*)>;

template <typename Opaque, typename Create, typename... Arguments>
Descriptor<Opaque> Describe(Create create, cublasStatus_t (*destroy)(Opaque*),
                            Arguments... arguments) {
  Opaque* descriptor = nullptr;
  CheckLt(create(&descriptor, arguments...), "describe a product");
  return {descriptor, destroy};
}

// The library is column-major, so it is asked for the transpose: weights · xᵀ. That transposes the
// first operand and not the second, which is the only form that it takes for FP8.
struct LtProduct {
  using Layout = Descriptor<cublasLtMatrixLayoutOpaque_t>;

  explicit LtProduct(const CublasLt::Shape& shape, const LtLibrary& library = LtLibrary::Get())
      : operation(Describe(library.create_operation, library.destroy_operation, CUBLAS_COMPUTE_32F,
                           CUDA_R_32F)),
        weights(LayoutOf(CUDA_R_8F_E4M3, shape.num_outputs, shape.depth)),
        x(LayoutOf(CUDA_R_8F_E4M3, shape.num_rows, shape.depth)),
        out(LayoutOf(CUDA_R_32F, shape.num_rows, shape.num_outputs)) {
    const int32_t transposed = CUBLAS_OP_T;
    CheckLt(library.set_operation(operation.get(), CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                  sizeof transposed),
            "transpose the weights");
  }

  // Our rows are its columns.
  static Layout LayoutOf(cudaDataType type, int num_rows, int num_cols) {
    const LtLibrary& library = LtLibrary::Get();
    return Describe(library.create_layout, library.destroy_layout, type, num_cols, num_rows,
                    num_cols);
  }

  const Descriptor<cublasLtMatmulDescOpaque_t> operation;
  const Layout weights;
  const Layout x;
  const Layout out;
};

}  // namespace

struct CublasLt::Algorithm {
  cublasLtMatmulAlgo_t value;
};

CublasLt::CublasLt(const Stream& stream, const Memory& workspace)
    : stream_(stream), workspace_(workspace) {
  stream.Bind();
  CheckLt(LtLibrary::Get().create(&handle_), "start");
}

CublasLt::~CublasLt() { LtLibrary::Get().destroy(handle_); }

bool CublasLt::Supports(const Shape& shape) {
  if (const auto known = algorithms_.find(shape); known != algorithms_.end()) {
    return known->second != nullptr;
  }
  const LtLibrary& library = LtLibrary::Get();
  const LtProduct product(shape);
  const auto preference = Describe(library.create_preference, library.destroy_preference);
  const uint64_t workspace_bytes = workspace_.size_bytes();
  CheckLt(library.set_preference(preference.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                 &workspace_bytes, sizeof workspace_bytes),
          "take the size of its workspace");
  cublasLtMatmulHeuristicResult_t best{};
  int count = 0;
  stream_.Bind();
  const cublasStatus_t status = library.find_algorithms(
      handle_, product.operation.get(), product.weights.get(), product.x.get(), product.out.get(),
      product.out.get(), preference.get(), 1, &best, &count);
  const bool is_found =
      status == CUBLAS_STATUS_SUCCESS && count > 0 && best.state == CUBLAS_STATUS_SUCCESS;
  algorithms_[shape] = is_found ? std::make_unique<Algorithm>(Algorithm{best.algo}) : nullptr;
  return is_found;
}

void CublasLt::Multiply(const Shape& shape, const std::byte* x, const std::byte* weights,
                        float* out) const {
  const LtProduct product(shape);
  const float one = 1, zero = 0;
  CheckLt(LtLibrary::Get().multiply(handle_, product.operation.get(), &one, weights,
                                    product.weights.get(), x, product.x.get(), &zero, out,
                                    product.out.get(), out, product.out.get(),
                                    &algorithms_.at(shape)->value, workspace_.data(),
                                    workspace_.size_bytes(), stream_.get()),
          "multiply");
}

}  // namespace kvrelay::cuda
