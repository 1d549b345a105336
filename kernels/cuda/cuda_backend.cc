#include "kernels/cuda/cuda_backend.h"

#include <stdexcept>

#include "kernels/accelerator.h"
#include "kernels/cuda/ceilings.h"
#include "kernels/cuda/cuda_attention.h"
#include "kernels/cuda/cuda_kv_store.h"
#include "kernels/cuda/cuda_matmul.h"
#include "kernels/cuda/cuda_sampler.h"
#include "kernels/cuda/devices.h"
#include "kernels/cuda/graph.h"
#include "kernels/cuda/nccl_links.h"
#include "kernels/reference/self_check.h"

namespace kvrelay {
namespace cuda {
namespace {

constexpr int kMinComputeCapability = 80;
// The check's products round their inputs to bf16 here, and to int8 in the reference.
constexpr float kCheckTolerance = 0.08F;
constexpr int64_t kUploadBytes = 2 << 20;

class CudaBuffer final : public Buffer {
 public:
  explicit CudaBuffer(Memory memory) : memory_(std::move(memory)) {}
  float* data() const override { return memory_.data<float>(); }

 private:
  const Memory memory_;
};

class CudaBackend final : public Backend, private Accelerator {
 public:
  CudaBackend(int device, DeviceInfo info, CudaWarner warn)
      : info_(std::move(info)), warn_(warn), stream_(device) {}

  std::string name() const override { return "cuda-sm" + std::to_string(info_.compute_capability); }
  Accelerator* accelerator() override { return this; }

  std::unique_ptr<Buffer> Allocate(int64_t num_floats) override {
    return std::make_unique<CudaBuffer>(Memory::OnDevice(num_floats * sizeof(float), stream_));
  }

  std::unique_ptr<Buffer> Upload(std::span<const float> values) override {
    return std::make_unique<CudaBuffer>(CopyToDevice(std::as_bytes(values)));
  }

  void Write(std::span<const float> values, float* target) override {
    uploader_.Send(values, target);
  }

  std::span<const float> Download(Rows rows) override {
    const int64_t count = int64_t{rows.num_rows} * rows.num_cols,
                  size_bytes = count * sizeof(float);
    if (size_bytes > downloaded_.size_bytes()) downloaded_ = Memory::Pinned(size_bytes, stream_);
    stream_.Copy(downloaded_.data(), rows.data, size_bytes, cudaMemcpyDeviceToHost);
    stream_.Wait();
    return {downloaded_.data<float>(), static_cast<size_t>(count)};
  }

  std::unique_ptr<Matrix> PackMatrix(std::span<const HostMatrix> parts) override {
    MatrixView shape;
    const std::vector<std::byte> bytes = StackRows(parts, shape);
    return Pack(shape, bytes);
  }

  std::unique_ptr<Matrix> PackQuantized(const QuantizedMatrix& weights) override {
    return Pack(
        {.num_rows = weights.num_rows, .num_cols = weights.num_cols, .format = weights.format},
        std::span(weights.data, weights.size_bytes()));
  }

  std::unique_ptr<KvStore> CreateKvStore(const KvGeometry& geometry, int num_pages) override {
    return std::make_unique<CudaKvStore>(geometry, num_pages, stream_, uploader_);
  }

  std::unique_ptr<Attention> CreateAttention(const AttentionSpec& spec) override {
    return CreateCudaAttention(spec, stream_, uploader_, info_.num_processors);
  }

  std::unique_ptr<Sampler> CreateSampler(int vocab_size) override {
    return CreateCudaSampler(vocab_size, stream_, uploader_);
  }

  void Reserve(const PassLimits& limits) override {
    matmul_.Reserve(limits.num_rows);
    list_.Get<int32_t>(limits.num_rows);  // it is in no graph, so it need not be fixed
  }

  std::unique_ptr<Graph> Record(const std::function<void()>& issue) override {
    // Graphs only save time. If the device itself has failed, the next op reports it.
    const auto give_up = [this](const std::string& cause) {
      can_record_ = false;
      if (warn_ == nullptr) return;
      warn_("cannot record a CUDA graph (" + cause +
            "); decode steps that have none launch their kernels one by one, which is slower");
    };
    try {
      if (can_record_) return CaptureGraph(stream_, issue);
    } catch (const std::bad_alloc&) {
      give_up("the GPU is out of memory");
    } catch (const std::runtime_error& error) {
      give_up(error.what());
    }
    return nullptr;
  }

  void Finish() override { stream_.Wait(); }

  void Embed(const Matrix& table, std::span<const int32_t> ids, WriteMode mode, Rows out) override {
    out.num_rows = std::ssize(ids);
    LaunchEmbed(ViewOf(table), uploader_.Send(ids, list_), mode, out, stream_);
  }

  void SelectRows(Rows x, std::span<const int32_t> indices, Rows out) override {
    out.num_rows = std::ssize(indices);
    LaunchSelectRows(x, uploader_.Send(indices, list_), out, stream_);
  }

  void Normalize(const Norm& norm, Rows x, Rows out) override {
    LaunchNormalize(norm, x, TypedRows::Of(out), stream_);
  }

  void MatMul(Rows x, const Matrix& weights, const float* bias, WriteMode mode, Rows out) override {
    LaunchNarrow(x, matmul_.Inputs(x.num_rows, ViewOf(weights)), stream_);
    matmul_.Multiply(x.num_rows, {weights, bias}, mode, out);
  }

  void Activate(Activation activation, Rows x, Rows multiplier) override {
    LaunchActivate(activation, x, multiplier, TypedRows::Of(x), stream_);
  }

  void Scale(float factor, Rows x, WriteMode mode, Rows out) override {
    LaunchScale(factor, x, mode, out, stream_);
  }

  void SoftCap(float cap, Rows x) override { LaunchSoftCap(cap, x, stream_); }

  void NormalizeAndMatMul(const Norm& norm, Rows x, Rows scratch, const Linear& linear,
                          Rows out) override {
    if (norm.size != x.num_cols) return Backend::NormalizeAndMatMul(norm, x, scratch, linear, out);
    LaunchNormalize(norm, x, matmul_.Inputs(x.num_rows, ViewOf(linear.weights)), stream_);
    matmul_.Multiply(x.num_rows, linear, WriteMode::kOverwrite, out);
  }

  void ActivateAndMatMul(Activation activation, Rows x, Rows multiplier, const Linear& linear,
                         WriteMode mode, Rows out) override {
    LaunchActivate(activation, x, multiplier, matmul_.Inputs(x.num_rows, ViewOf(linear.weights)),
                   stream_);
    matmul_.Multiply(x.num_rows, linear, mode, out);
  }

 private:
  DeviceMemoryUse memory() const override {
    size_t free = 0, total = 0;
    stream_.Bind();
    KVRELAY_CUDA(cudaMemGetInfo(&free, &total));
    return {static_cast<int64_t>(total), static_cast<int64_t>(free), Memory::TotalOnDevices()};
  }

  DeviceCeilings MeasureCeilings(int64_t size_bytes) override {
    return cuda::MeasureCeilings(size_bytes, stream_);
  }

  std::unique_ptr<CommunicatorFactory> LoadLinks() override {
    return CreateNcclLinks(stream_.device());
  }

  Memory CopyToDevice(std::span<const std::byte> bytes) {
    Memory memory = Memory::OnDevice(std::ssize(bytes), stream_);
    uploader_.Send(bytes, memory.data());
    return memory;
  }

  std::unique_ptr<Matrix> Pack(const MatrixView& shape, std::span<const std::byte> bytes) {
    matmul_.Note(shape);
    return std::make_unique<CudaMatrix>(shape, CopyToDevice(bytes));
  }

  const DeviceInfo info_;
  const CudaWarner warn_;  // may be null
  const Stream stream_;
  Uploader uploader_{stream_, kUploadBytes};
  MatMulRunner matmul_{stream_};
  Scratch list_{stream_};
  Memory downloaded_;
  bool can_record_ = true;
};

std::unique_ptr<Backend> Open(int device, CudaWarner warn) {
  const DeviceInfo info = DescribeDevice(device);
  const std::string name = "GPU " + std::to_string(device);
  if (info.compute_capability < kMinComputeCapability) {
    throw std::runtime_error(name + " is sm_" + std::to_string(info.compute_capability) +
                             ", and sm_80 is the least");
  }
  auto backend = std::make_unique<CudaBackend>(device, info, warn);
  if (const std::optional<std::string> fault = CheckAgainstReference(*backend, kCheckTolerance)) {
    throw std::runtime_error(name + " failed its check: " + *fault);
  }
  return backend;
}

}  // namespace
}  // namespace cuda

CudaBackendResult CreateCudaBackend(int device, CudaWarner warn) {
  try {
    return {.backend = cuda::Open(device, warn), .is_gpu_present = true};
  } catch (const std::bad_alloc&) {
    return {.problem = "GPU " + std::to_string(device) + " has no free memory",
            .is_gpu_present = true};
  } catch (const std::runtime_error& error) {
    return {.problem = error.what(), .is_gpu_present = cuda::IsGpuPresent()};
  }
}

bool HasCudaBackend() { return true; }

}  // namespace kvrelay
