#pragma once

#include <functional>
#include <limits>
#include <new>

#include "kernels/backend.h"
#include "kernels/reference/reference_backend.h"

namespace kvrelay::test {

// The reference back end, with places to plant a bug and counts of its work.
class FaultyBackend final : public Backend {
 public:
  std::function<void(AttentionSpec&)> corrupt_spec = [](AttentionSpec&) {};
  std::function<void(int& window, Rows queries)> corrupt_attend = [](int&, Rows) {};
  int num_matrices_that_fit = std::numeric_limits<int>::max();

  int num_allocations = 0;
  std::vector<int> matmul_rows;  // The number of rows of each product, in order.

  std::string name() const override { return "faulty"; }

  std::unique_ptr<Buffer> Allocate(int64_t num_floats) override {
    ++num_allocations;
    return inner_->Allocate(num_floats);
  }
  std::unique_ptr<Matrix> PackMatrix(std::span<const HostMatrix> parts) override {
    if (num_matrices_that_fit-- <= 0) throw std::bad_alloc();
    return inner_->PackMatrix(parts);
  }
  std::unique_ptr<Attention> CreateAttention(const AttentionSpec& spec) override {
    AttentionSpec corrupted = spec;
    corrupt_spec(corrupted);
    return std::make_unique<FaultyAttention>(*this, inner_->CreateAttention(corrupted));
  }

  std::unique_ptr<Matrix> PackQuantized(const QuantizedMatrix& weights) override {
    return inner_->PackQuantized(weights);
  }
  std::unique_ptr<KvStore> CreateKvStore(const KvGeometry& geometry, int num_pages) override {
    return inner_->CreateKvStore(geometry, num_pages);
  }

 private:
  void Execute(const Op& op) override {
    if (const auto* product = std::get_if<MatMulOp>(&op))
      matmul_rows.push_back(product->x.num_rows);
    inner_->Run(op);
  }

  class FaultyAttention final : public Attention {
   public:
    FaultyAttention(const FaultyBackend& backend, std::unique_ptr<Attention> inner)
        : backend_(backend), inner_(std::move(inner)) {}

    void Plan(const PagedBatch& batch, KvStore& store) override { inner_->Plan(batch, store); }
    void RotateAndStore(int layer, Rows qkv) override { inner_->RotateAndStore(layer, qkv); }
    void RotateQueries(int layer, Rows queries) override { inner_->RotateQueries(layer, queries); }
    void Attend(int layer, int window, Rows queries, Rows out) override {
      backend_.corrupt_attend(window, queries);
      inner_->Attend(layer, window, queries, out);
    }

   private:
    const FaultyBackend& backend_;
    std::unique_ptr<Attention> inner_;
  };

  std::unique_ptr<Backend> inner_ = CreateReferenceBackend();
};

}  // namespace kvrelay::test
