#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <variant>

#include "kernels/backend.h"
#include "kernels/mapped_memory.h"

namespace kvrelay {

// Passes everything on to a back end in host memory, except matrix products, which go to a
// function. Calibration thus sees the input of every projection, and knows nothing about
// architectures.
class ProductHook final : public Backend {
 public:
  ProductHook(Backend& inner, std::function<void(const MatMulOp&)> on_product)
      : inner_(inner), on_product_(std::move(on_product)) {}

  std::string name() const override { return inner_.name(); }
  std::unique_ptr<Buffer> Allocate(int64_t num_floats) override {
    return std::make_unique<MappedBuffer>(num_floats);
  }
  std::unique_ptr<Matrix> PackMatrix(std::span<const HostMatrix> parts) override {
    return inner_.PackMatrix(parts);
  }
  std::unique_ptr<Matrix> PackQuantized(const QuantizedMatrix& weights) override {
    return inner_.PackQuantized(weights);
  }
  std::unique_ptr<KvStore> CreateKvStore(const KvGeometry& geometry, int num_pages) override {
    return inner_.CreateKvStore(geometry, num_pages);
  }
  std::unique_ptr<Attention> CreateAttention(const AttentionSpec& spec) override {
    return inner_.CreateAttention(spec);
  }
  std::unique_ptr<Recurrence> CreateRecurrence(const RecurrentShape& shape) override {
    return inner_.CreateRecurrence(shape);
  }

 private:
  // Each layer allocates its large buffers anew, which would leave the heap full of holes.
  struct MappedBuffer final : Buffer {
    explicit MappedBuffer(int64_t num_floats)
        : memory(num_floats * SizeOf(DType::kF32), MappedMemory::Use::kDense) {}
    void* data() const override { return memory.data(); }

    MappedMemory memory;
  };

  void Execute(const Op& op) override {
    if (const auto* product = std::get_if<MatMulOp>(&op)) return on_product_(*product);
    inner_.Run(op);
  }

  Backend& inner_;
  const std::function<void(const MatMulOp&)> on_product_;
};

}  // namespace kvrelay
