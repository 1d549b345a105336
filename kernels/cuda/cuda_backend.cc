#include "kernels/cuda/cuda_backend.h"

#include <stdexcept>
#include <utility>

#include "kernels/accelerator.h"
#include "kernels/cuda/attention_check.h"
#include "kernels/cuda/ceilings.h"
#include "kernels/cuda/cuda_attention.h"
#include "kernels/cuda/cuda_expert_mixer.h"
#include "kernels/cuda/cuda_kv_store.h"
#include "kernels/cuda/cuda_matmul.h"
#include "kernels/cuda/cuda_recurrence.h"
#include "kernels/cuda/cuda_sampler.h"
#include "kernels/cuda/cuda_state_store.h"
#include "kernels/cuda/device_address_space.h"
#include "kernels/cuda/devices.h"
#include "kernels/cuda/graph.h"
#include "kernels/cuda/nccl_communicator.h"
#include "kernels/cuda/ops.h"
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
  void* data() const override { return memory_.data(); }

 private:
  const Memory memory_;
};

class CudaBackend final : public Backend, private Accelerator {
 public:
  CudaBackend(int device, DeviceInfo info, CudaWarner warn)
      : info_(std::move(info)), warn_(warn), stream_(device, ProbeKernelFeatures(device)) {}

  std::string name() const override { return "cuda-sm" + std::to_string(info_.compute_capability); }
  Accelerator* accelerator() override { return this; }
  bool takes_16_bit_activations() const override { return true; }

  std::unique_ptr<Buffer> Allocate(int64_t num_floats) override {
    return std::make_unique<CudaBuffer>(Memory::OnDevice(num_floats * sizeof(float), stream_));
  }

  void Write(std::span<const float> values, Rows target) override {
    uploader_.Send(values, target.row(0));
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
    return Adopt(UploadMatrix(parts, stream_, uploader_));
  }

  std::unique_ptr<Matrix> PackQuantized(const QuantizedMatrix& weights) override {
    return Adopt(UploadMatrix(weights, stream_, uploader_));
  }

  std::unique_ptr<KvStore> CreateKvStore(const KvGeometry& geometry, int num_pages) override {
    return std::make_unique<CudaKvStore>(geometry, num_pages, stream_, uploader_);
  }

  std::unique_ptr<KvStore> CreateStateStore(const RecurrentShape& shape, int num_layers,
                                            int num_states) override {
    return std::make_unique<CudaStateStore>(shape, num_layers, num_states, stream_);
  }

  std::unique_ptr<Recurrence> CreateRecurrence(const RecurrentShape& shape) override {
    return CreateCudaRecurrence(shape, stream_, uploader_);
  }

  std::unique_ptr<Attention> CreateAttention(const AttentionSpec& spec) override {
    return CreateCudaAttention(spec, stream_, uploader_, info_.num_processors);
  }

  std::unique_ptr<ExpertMixer> CreateExpertMixer(const std::vector<ExpertLayer>& layers) override {
    return CreateCudaExpertMixer(layers, stream_, uploader_);
  }

  std::unique_ptr<Sampler> CreateSampler(int vocab_size) override {
    return CreateCudaSampler(vocab_size, stream_, uploader_);
  }

  void Reserve(const PassLimits& limits) override {
    matmul_.Reserve(limits.num_rows);
    indices_.Get<int32_t>(limits.num_rows);  // No graph uses it, so it may still move.
  }

  std::unique_ptr<Graph> Capture(const std::function<void()>& issue) override {
    // Graphs only save time. If the device itself has failed, the next op reports it.
    const auto give_up = [this](const std::string& cause) {
      can_capture_ = false;
      if (warn_ == nullptr) return;
      warn_("cannot record a CUDA graph (" + cause +
            "); decode steps that have none launch their kernels one by one, which is slower");
    };
    try {
      if (can_capture_) return CaptureGraph(stream_, issue);
    } catch (const std::bad_alloc&) {
      give_up("the GPU is out of memory");
    } catch (const std::runtime_error& error) {
      give_up(error.what());
    }
    return nullptr;
  }

  void Finish() override { stream_.Wait(); }

  void EndStartUpCheck() { matmul_.EndStartUpCheck(); }

 private:
  void Execute(const Op& op) override { LaunchOp(op, {stream_, uploader_, indices_, matmul_}); }

  void ExecuteFused(const Op& producer, const MatMulOp& product) override {
    LaunchFusedOp(producer, product, {stream_, uploader_, indices_, matmul_});
  }

  DeviceMemoryUse memory() const override {
    size_t free = 0, total = 0;
    stream_.Bind();
    KVRELAY_CUDA(cudaMemGetInfo(&free, &total));
    return {static_cast<int64_t>(total), static_cast<int64_t>(free),
            Memory::TotalOn(stream_.device()), info_.num_processors, HasVirtualMemory(stream_)};
  }

  std::optional<std::string> CheckAttention(const AttentionSpec& spec,
                                            const KvGeometry& geometry) override {
    return CheckAttentionKernels(*this, stream_.features(), spec, geometry, warn_);
  }

  DeviceCeilings MeasureCeilings(int64_t size_bytes) override {
    return cuda::MeasureCeilings(size_bytes, stream_);
  }

  std::unique_ptr<CommunicatorFactory> CreateCommunicatorFactory() override {
    return CreateNcclFactory(stream_.device());
  }

  std::vector<std::unique_ptr<Collectives>> JoinRanks(std::span<Backend* const> ranks) override {
    std::vector<const Stream*> streams;
    for (Backend* rank : ranks) streams.push_back(&static_cast<CudaBackend*>(rank)->stream_);
    return CreateNcclCollectives(streams);
  }

  std::unique_ptr<Matrix> Adopt(std::unique_ptr<Matrix> matrix) {
    matmul_.Note(ViewOf(*matrix));
    return matrix;
  }

  const DeviceInfo info_;
  const CudaWarner warn_;  // may be null
  Stream stream_;
  Uploader uploader_{stream_, kUploadBytes};
  MatMulRunner matmul_{stream_, uploader_, info_, warn_};
  Scratch indices_{stream_};
  Memory downloaded_;
  bool can_capture_ = true;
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
  backend->EndStartUpCheck();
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

int CountGpus() {
  try {
    return cuda::CountDevices();
  } catch (const std::runtime_error&) {
    return 0;  // A worker reports the cause.
  }
}

}  // namespace kvrelay
