#include "kernels/reference/reference_backend.h"

#include "kernels/reference/reference_attention.h"
#include "kernels/reference/reference_ops.h"

namespace kvrelay {
namespace {

class ReferenceBuffer final : public Buffer {
 public:
  explicit ReferenceBuffer(int64_t num_floats) : values_(std::make_unique<float[]>(num_floats)) {}
  void* data() const override { return values_.get(); }

 private:
  std::unique_ptr<float[]> values_;
};

class ReferenceBackend final : public Backend {
 public:
  std::string name() const override { return "reference"; }

  std::unique_ptr<Buffer> Allocate(int64_t num_floats) override {
    return std::make_unique<ReferenceBuffer>(num_floats);
  }

  std::unique_ptr<Matrix> PackMatrix(std::span<const HostMatrix> parts) override {
    return std::make_unique<ReferenceMatrix>(parts);
  }

  std::unique_ptr<Matrix> PackQuantized(const QuantizedMatrix& weights) override {
    return std::make_unique<ReferenceMatrix>(weights);
  }

  std::unique_ptr<KvStore> CreateKvStore(const KvGeometry& geometry, int num_pages) override {
    return CreateReferenceKvStore(geometry, num_pages);
  }

  std::unique_ptr<Attention> CreateAttention(const AttentionSpec& spec) override {
    return CreateReferenceAttention(spec);
  }

 private:
  void Execute(const Op& op) override { RunReferenceOp(op); }
};

}  // namespace

std::unique_ptr<Backend> CreateReferenceBackend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace kvrelay
