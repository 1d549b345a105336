// The CUDA back end, for a contract suite whose tests keep their rows in host memory.
#include "kernels/cuda/cuda_backend.h"
#include "kernels/reference/reference_backend.h"
#include "tests/kernels/backend_fixture.h"

namespace kvrelay {
namespace {

// Rows, gaps and all, that are on the device for as long as this lives.
class Visit {
 public:
  Visit(Backend& backend, Rows host)
      : backend_(backend),
        host_(host),
        size_(host.data && host.num_rows > 0 ? (host.num_rows - 1) * host.stride + host.num_cols
                                             : 0),
        buffer_(backend.Upload({host.data, static_cast<size_t>(size_)})) {}
  Visit(Backend& backend, const float* vector, int size)
      : Visit(backend, {const_cast<float*>(vector), 1, size, size}) {}

  Rows rows() const {
    return {host_.data ? buffer_->data() : nullptr, host_.num_rows, host_.num_cols, host_.stride};
  }

  void CopyBack() const {
    const std::span<const float> values = backend_.Download({buffer_->data(), 1, size_, size_});
    std::copy(values.begin(), values.end(), host_.data);
  }

 private:
  Backend& backend_;
  const Rows host_;
  const int size_;
  const std::unique_ptr<Buffer> buffer_;
};

class VisitingAttention final : public Attention {
 public:
  VisitingAttention(Backend& backend, const AttentionSpec& spec)
      : backend_(backend), inner_(backend.CreateAttention(spec)) {}

  void Plan(const PagedBatch& batch, KvStore& store) override { inner_->Plan(batch, store); }

  void RotateAndStore(int layer, Rows qkv) override {
    const Visit visit(backend_, qkv);
    inner_->RotateAndStore(layer, visit.rows());
    visit.CopyBack();
  }

  void Attend(int layer, int window, Rows queries, Rows out) override {
    const Visit result(backend_, out);
    inner_->Attend(layer, window, Visit(backend_, queries).rows(), result.rows());
    result.CopyBack();
  }

 private:
  Backend& backend_;
  const std::unique_ptr<Attention> inner_;
};

class VisitingBackend final : public Backend {
 public:
  explicit VisitingBackend(std::unique_ptr<Backend> device) : device_(std::move(device)) {}

  std::string name() const override { return device_->name(); }
  std::unique_ptr<Buffer> Allocate(int64_t num_floats) override {
    return host_->Allocate(num_floats);
  }
  std::unique_ptr<Buffer> Upload(std::span<const float> values) override {
    return host_->Upload(values);
  }
  std::span<const float> Download(Rows rows) override { return host_->Download(rows); }

  std::unique_ptr<Matrix> PackMatrix(std::span<const HostMatrix> parts) override {
    return device_->PackMatrix(parts);
  }
  std::unique_ptr<Matrix> PackQuantized(const QuantizedMatrix& weights) override {
    return device_->PackQuantized(weights);
  }
  std::unique_ptr<KvStore> CreateKvStore(const KvGeometry& geometry, int num_pages) override {
    return device_->CreateKvStore(geometry, num_pages);
  }
  std::unique_ptr<Attention> CreateAttention(const AttentionSpec& spec) override {
    return std::make_unique<VisitingAttention>(*device_, spec);
  }

  void Embed(const Matrix& table, std::span<const int32_t> ids, WriteMode mode, Rows out) override {
    Run({}, out, [&](Rows, Rows result) { device_->Embed(table, ids, mode, result); });
  }

  void SelectRows(Rows x, std::span<const int32_t> indices, Rows out) override {
    Run(x, out, [&](Rows input, Rows result) { device_->SelectRows(input, indices, result); });
  }

  void Normalize(const Norm& norm, Rows x, Rows out) override {
    const int size = norm.per_group ? x.num_cols : norm.size;
    const Visit weight(*device_, norm.weight, size), bias(*device_, norm.bias, size);
    Run(x, out, [&](Rows input, Rows result) {
      device_->Normalize({norm.kind, norm.epsilon, norm.size, weight.rows().data, bias.rows().data,
                          norm.per_group},
                         input, result);
    });
  }

  void MatMul(Rows x, const Matrix& weights, const float* bias, WriteMode mode, Rows out) override {
    const Visit offsets(*device_, bias, weights.num_rows());
    Run(x, out, [&](Rows input, Rows result) {
      device_->MatMul(input, weights, offsets.rows().data, mode, result);
    });
  }

  void Activate(Activation activation, Rows x, Rows multiplier) override {
    Run(multiplier, x,
        [&](Rows factors, Rows result) { device_->Activate(activation, result, factors); });
  }

  void Scale(float factor, Rows x, WriteMode mode, Rows out) override {
    Run(x, out, [&](Rows input, Rows result) { device_->Scale(factor, input, mode, result); });
  }

  void SoftCap(float cap, Rows x) override {
    Run(x, x, [&](Rows, Rows result) { device_->SoftCap(cap, result); });
  }

  void NormalizeAndMatMul(const Norm& norm, Rows x, Rows scratch, const Linear& linear,
                          Rows out) override {
    const Visit weight(*device_, norm.weight, norm.size), bias(*device_, norm.bias, norm.size);
    const Visit offsets(*device_, linear.bias, out.num_cols), middle(*device_, scratch);
    Run(x, out, [&](Rows input, Rows result) {
      device_->NormalizeAndMatMul(
          {norm.kind, norm.epsilon, norm.size, weight.rows().data, bias.rows().data}, input,
          middle.rows(), {linear.weights, offsets.rows().data}, result);
    });
  }

  void ActivateAndMatMul(Activation activation, Rows x, Rows multiplier, const Linear& linear,
                         WriteMode mode, Rows out) override {
    const Visit offsets(*device_, linear.bias, out.num_cols), factors(*device_, multiplier);
    Run(x, out, [&](Rows input, Rows result) {
      device_->ActivateAndMatMul(activation, input, factors.rows(),
                                 {linear.weights, offsets.rows().data}, mode, result);
    });
  }

 private:
  // An op in place stays in place.
  template <typename Op>
  void Run(Rows x, Rows out, Op op) {
    const Visit input(*device_, x);
    if (out.data == x.data) {
      op(input.rows(), Rows{input.rows().data, out.num_rows, out.num_cols, out.stride});
      return input.CopyBack();
    }
    const Visit result(*device_, out);
    op(input.rows(), result.rows());
    result.CopyBack();
  }

  const std::unique_ptr<Backend> host_ = CreateReferenceBackend();
  const std::unique_ptr<Backend> device_;
};

}  // namespace

std::vector<std::string> BackendNames() { return {"cuda"}; }

std::unique_ptr<Backend> CreateNamedBackend(const std::string& /*name*/, int /*num_threads*/,
                                            std::string& absence) {
  CudaBackendResult result = CreateCudaBackend(0);
  if (result.backend) return std::make_unique<VisitingBackend>(std::move(result.backend));
  if (result.problem.starts_with("no GPU was found")) {
    absence = result.problem;
  } else {
    ADD_FAILURE() << result.problem;
  }
  return nullptr;
}

}  // namespace kvrelay
