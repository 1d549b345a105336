// Wraps the CUDA back end for the contract suite, whose tests keep their tensors in host memory.
#include <algorithm>
#include <vector>

#include "kernels/cuda/cuda_backend.h"
#include "kernels/reference/reference_backend.h"
#include "tests/kernels/backend_fixture.h"

namespace kvrelay {
namespace {

// Copies host tensors to the device, gaps and all, and points them there. Calls `run`, and copies
// them back. Tensors that overlap on the host overlap on the device too.
template <typename Run>
void RunOnDevice(Backend& device, std::vector<Rows*> tensors, Run run) {
  std::erase_if(tensors, [](const Rows* tensor) { return tensor->num_rows == 0; });
  std::ranges::sort(tensors, {}, &Rows::data);
  const auto end_of = [](const Rows* tensor) {
    return tensor->row(tensor->num_rows - 1) + tensor->num_cols;
  };
  std::vector<std::pair<std::span<float>, std::unique_ptr<Buffer>>> copies;
  for (auto first = tensors.begin(); first != tensors.end();) {
    float *begin = (*first)->row(0), *end = end_of(*first);
    auto last = first + 1;
    for (; last != tensors.end() && (*last)->row(0) < end; ++last) {
      end = std::max(end, end_of(*last));
    }
    const std::span<float> host(begin, end);
    copies.emplace_back(host, device.Upload(host));
    auto* const on_device = static_cast<float*>(copies.back().second->data());
    for (; first != last; ++first) (*first)->data = on_device + ((*first)->row(0) - begin);
  }
  run();
  for (const auto& [host, buffer] : copies) {
    std::ranges::copy(device.Download(buffer->View(1, std::ssize(host))), host.begin());
  }
}

void ListTensors(Op& op, std::vector<Rows*>& tensors) {
  ForEachTensor(op, [&](const Rows& tensor) { tensors.push_back(const_cast<Rows*>(&tensor)); });
}

class CopyingAttention final : public Attention {
 public:
  CopyingAttention(Backend& device, const AttentionSpec& spec)
      : device_(device), inner_(device.CreateAttention(spec)) {}

  void Plan(const PagedBatch& batch, KvStore& store) override { inner_->Plan(batch, store); }

  void RotateAndStore(int layer, Rows qkv) override {
    RunOnDevice(device_, {&qkv}, [&] { inner_->RotateAndStore(layer, qkv); });
  }

  void RotateQueries(int layer, Rows queries) override {
    RunOnDevice(device_, {&queries}, [&] { inner_->RotateQueries(layer, queries); });
  }

  void Attend(int layer, int window, Rows queries, Rows out) override {
    RunOnDevice(device_, {&queries, &out}, [&] { inner_->Attend(layer, window, queries, out); });
  }

 private:
  Backend& device_;
  const std::unique_ptr<Attention> inner_;
};

class CopyingRecurrence final : public Recurrence {
 public:
  CopyingRecurrence(Backend& device, const RecurrentShape& shape)
      : device_(device), inner_(device.CreateRecurrence(shape)) {}

  void Plan(const StateBatch& batch, KvStore& states) override { inner_->Plan(batch, states); }

  void Run(int layer, const RecurrentWeights& weights, Rows channels, Rows gates,
           Rows out) override {
    RecurrentWeights moved = weights;
    RunOnDevice(device_, {&moved.conv, &moved.log_rate, &moved.decay_bias, &channels, &gates, &out},
                [&] { inner_->Run(layer, moved, channels, gates, out); });
  }

  void AwaitStored(int layer) override { inner_->AwaitStored(layer); }

 private:
  Backend& device_;
  const std::unique_ptr<Recurrence> inner_;
};

class CopyingExpertMixer final : public ExpertMixer {
 public:
  CopyingExpertMixer(Backend& device, const std::vector<ExpertLayer>& layers)
      : device_(device), inner_(device.CreateExpertMixer(layers)) {}

  void Reserve(int num_rows) override { inner_->Reserve(num_rows); }

  void Mix(int layer, Rows x, Rows scores, Rows out) override {
    RunOnDevice(device_, {&x, &scores, &out}, [&] { inner_->Mix(layer, x, scores, out); });
  }

 private:
  Backend& device_;
  const std::unique_ptr<ExpertMixer> inner_;
};

class CopyingBackend final : public Backend {
 public:
  explicit CopyingBackend(std::unique_ptr<Backend> device) : device_(std::move(device)) {}

  std::string name() const override { return device_->name(); }
  std::unique_ptr<Buffer> Allocate(int64_t num_floats) override {
    return host_->Allocate(num_floats);
  }
  std::unique_ptr<Matrix> PackMatrix(std::span<const HostMatrix> parts) override {
    return device_->PackMatrix(parts);
  }
  std::unique_ptr<Matrix> PackQuantized(const QuantizedMatrix& weights) override {
    return device_->PackQuantized(weights);
  }
  std::unique_ptr<KvStore> CreateKvStore(const KvGeometry& geometry, int num_pages) override {
    return device_->CreateKvStore(geometry, num_pages);
  }
  std::unique_ptr<KvStore> CreateStateStore(const RecurrentShape& shape, int num_layers,
                                            int num_states) override {
    return device_->CreateStateStore(shape, num_layers, num_states);
  }
  std::unique_ptr<Recurrence> CreateRecurrence(const RecurrentShape& shape) override {
    return std::make_unique<CopyingRecurrence>(*device_, shape);
  }
  std::unique_ptr<Attention> CreateAttention(const AttentionSpec& spec) override {
    return std::make_unique<CopyingAttention>(*device_, spec);
  }
  std::unique_ptr<ExpertMixer> CreateExpertMixer(const std::vector<ExpertLayer>& layers) override {
    return std::make_unique<CopyingExpertMixer>(*device_, layers);
  }

 private:
  void Execute(const Op& op) override {
    Op moved = op;
    std::vector<Rows*> tensors;
    ListTensors(moved, tensors);
    RunOnDevice(*device_, tensors, [&] { device_->Run(moved); });
  }

  void ExecuteFused(const Op& producer, const MatMulOp& product) override {
    Op first = producer, second = product;
    std::vector<Rows*> tensors;
    ListTensors(first, tensors);
    ListTensors(second, tensors);
    RunOnDevice(*device_, tensors, [&] { device_->RunFused(first, std::get<MatMulOp>(second)); });
  }

  const std::unique_ptr<Backend> host_ = CreateReferenceBackend();
  const std::unique_ptr<Backend> device_;
};

}  // namespace

std::vector<std::string> BackendNames() { return {"cuda"}; }

std::unique_ptr<Backend> CreateNamedBackend(const std::string& /*name*/, int /*num_threads*/,
                                            std::string& absence) {
  CudaBackendResult result = CreateCudaBackend(0);
  if (result.backend) return std::make_unique<CopyingBackend>(std::move(result.backend));
  if (result.problem.starts_with("no GPU was found")) {
    absence = result.problem;
  } else {
    ADD_FAILURE() << result.problem;
  }
  return nullptr;
}

}  // namespace kvrelay
