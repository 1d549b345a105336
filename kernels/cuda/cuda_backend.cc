#include "kernels/cuda/cuda_backend.h"

#include <stdexcept>

#include "kernels/cuda/cuda_attention.h"
#include "kernels/cuda/cuda_kv_store.h"
#include "kernels/cuda/cuda_matmul.h"
#include "kernels/own_memory.h"
#include "kernels/reference/self_check.h"

namespace kvrelay {
namespace cuda {
namespace {

constexpr int kMinComputeCapability = 80;
// The check's products round their inputs to bf16 here, and to int8 in the reference.
constexpr float kCheckTolerance = 0.08F;

int AttributeOf(int device, cudaDeviceAttr attribute) {
  int value = 0;
  KVRELAY_CUDA(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

int ComputeCapabilityOf(int device) {
  return 10 * AttributeOf(device, cudaDevAttrComputeCapabilityMajor) +
         AttributeOf(device, cudaDevAttrComputeCapabilityMinor);
}

class CudaBuffer final : public Buffer {
 public:
  explicit CudaBuffer(DeviceMemory memory) : memory_(std::move(memory)) {}
  float* data() const override { return memory_.data<float>(); }

 private:
  const DeviceMemory memory_;
};

const MatrixView& ViewOf(const Matrix& matrix) {
  return static_cast<const CudaMatrix&>(matrix).view();
}

class CudaBackend final : public Backend, public OwnMemory {
 public:
  explicit CudaBackend(int device) : stream_(device), matmul_(stream_) {}

  std::string name() const override {
    return "cuda-sm" + std::to_string(ComputeCapabilityOf(stream_.device()));
  }

  int64_t FreeBytes() const override {
    size_t free = 0, total = 0;
    stream_.Bind();
    KVRELAY_CUDA(cudaMemGetInfo(&free, &total));
    return static_cast<int64_t>(free);
  }

  std::unique_ptr<Buffer> Allocate(int64_t num_floats) override {
    stream_.Bind();
    return std::make_unique<CudaBuffer>(DeviceMemory(num_floats * sizeof(float)));
  }

  std::unique_ptr<Buffer> Upload(std::span<const float> values) override {
    return std::make_unique<CudaBuffer>(CopyToDevice(std::as_bytes(values), bounce_, stream_));
  }

  std::span<const float> Download(Rows rows) override {
    const size_t count = size_t{1} * rows.num_rows * rows.num_cols;
    stream_.Bind();
    downloaded_.Reserve(count * sizeof(float));
    stream_.Copy(downloaded_.data(), rows.data, count * sizeof(float), cudaMemcpyDeviceToHost);
    stream_.Wait();
    return {downloaded_.data<float>(), count};
  }

  std::unique_ptr<Matrix> PackMatrix(std::span<const HostMatrix> parts) override {
    MatrixView shape;
    const std::vector<std::byte> bytes = StackRows(parts, shape);
    return std::make_unique<CudaMatrix>(shape, CopyToDevice(bytes, bounce_, stream_));
  }

  std::unique_ptr<Matrix> PackQuantized(const QuantizedMatrix& weights) override {
    return std::make_unique<CudaMatrix>(
        MatrixView{
            .num_rows = weights.num_rows, .num_cols = weights.num_cols, .format = weights.format},
        CopyToDevice(std::span(weights.data, weights.size_bytes()), bounce_, stream_));
  }

  std::unique_ptr<KvStore> CreateKvStore(const KvGeometry& geometry, int num_pages) override {
    return std::make_unique<CudaKvStore>(geometry, num_pages, stream_);
  }

  std::unique_ptr<Attention> CreateAttention(const AttentionSpec& spec) override {
    return CreateCudaAttention(spec, stream_,
                               AttributeOf(stream_.device(), cudaDevAttrMultiProcessorCount));
  }

  void Embed(const Matrix& table, std::span<const int32_t> ids, WriteMode mode, Rows out) override {
    out.num_rows = std::ssize(ids);
    LaunchEmbed(ViewOf(table), ids_.Send(ids, stream_), mode, out, stream_);
  }

  void SelectRows(Rows x, std::span<const int32_t> indices, Rows out) override {
    out.num_rows = std::ssize(indices);
    LaunchSelectRows(x, indices_.Send(indices, stream_), out, stream_);
  }

  void Normalize(const Norm& norm, Rows x, Rows out) override {
    LaunchNormalize(norm, x, out, stream_);
  }

  void MatMul(Rows x, const Matrix& weights, const float* bias, WriteMode mode, Rows out) override {
    matmul_.Run(x, ViewOf(weights), bias, mode, out);
  }

  void Activate(Activation activation, Rows x, Rows multiplier) override {
    LaunchActivate(activation, x, multiplier, stream_);
  }

 private:
  const Stream stream_;
  MatMulRunner matmul_;
  PinnedMemory bounce_;
  PinnedMemory downloaded_;
  DeviceList ids_;
  DeviceList indices_;
};

std::unique_ptr<Backend> Open(int device) {
  int num_devices = 0;  // a failure leaves it unwritten
  if (const cudaError_t error = cudaGetDeviceCount(&num_devices); error != cudaSuccess) {
    throw std::runtime_error(std::string("no GPU was found (") + cudaGetErrorString(error) + ")");
  }
  const std::string name = "GPU " + std::to_string(device);
  if (device >= num_devices) {
    throw std::runtime_error("there is no " + name + " among the " + std::to_string(num_devices) +
                             " found");
  }
  if (const int capability = ComputeCapabilityOf(device); capability < kMinComputeCapability) {
    throw std::runtime_error(name + " is sm_" + std::to_string(capability) +
                             ", and sm_80 is the least");
  }
  auto backend = std::make_unique<CudaBackend>(device);
  if (const std::optional<std::string> fault = CheckAgainstReference(*backend, kCheckTolerance)) {
    throw std::runtime_error(name + " failed its check: " + *fault);
  }
  return backend;
}

}  // namespace
}  // namespace cuda

CudaBackendResult CreateCudaBackend(int device) {
  try {
    return {cuda::Open(device)};
  } catch (const std::bad_alloc&) {
    return {.problem = "GPU " + std::to_string(device) + " has no free memory"};
  } catch (const std::runtime_error& error) {
    return {.problem = error.what()};
  }
}

bool HasCudaBackend() { return true; }

}  // namespace kvrelay
