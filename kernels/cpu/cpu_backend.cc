#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <system_error>

#include "kernels/cpu/cpu_attention.h"
#include "kernels/cpu/cpu_kv_store.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/targets.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/reference/self_check.h"

namespace kvrelay {
namespace {

class CpuBuffer final : public Buffer {
 public:
  explicit CpuBuffer(int64_t num_floats) { floats_.Reserve(std::max<int64_t>(num_floats, 1)); }
  float* data() const override { return floats_.data(); }

 private:
  Scratch<float> floats_;
};

// The row-wise ops take about a cycle for each element.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const KernelTable& kernels, int num_threads, std::shared_ptr<WeightStore> keeper)
      : kernels_(kernels),
        pool_(num_threads),
        matmul_(kernels, pool_),
        keeper_(std::move(keeper)) {}

  std::string name() const override { return std::string("cpu-") + kernels_.name; }

  std::unique_ptr<Buffer> Allocate(int64_t num_floats) override {
    return std::make_unique<CpuBuffer>(num_floats);
  }

  std::unique_ptr<Buffer> Upload(std::span<const float> values) override {
    std::unique_ptr<Buffer> buffer = Allocate(std::ssize(values));
    std::copy(values.begin(), values.end(), buffer->data());
    return buffer;
  }

  std::span<const float> Download(Rows rows) override {
    return {rows.data, static_cast<size_t>(rows.num_rows) * rows.num_cols};
  }

  std::unique_ptr<Matrix> PackMatrix(std::span<const HostMatrix> parts) override {
    if (keeper_) return std::make_unique<PackedMatrix>(parts, kernels_.num_lanes, *keeper_, pool_);
    return std::make_unique<PackedMatrix>(parts, kernels_.num_lanes, arena_, pool_);
  }

  std::unique_ptr<Matrix> PackQuantized(const QuantizedMatrix& weights) override {
    if (keeper_) return std::make_unique<PackedQuantized>(weights, *keeper_);
    return std::make_unique<PackedQuantized>(weights, arena_);
  }

  std::unique_ptr<KvStore> CreateKvStore(const KvGeometry& geometry, int num_pages) override {
    return std::make_unique<CpuKvStore>(geometry, num_pages);
  }

  std::unique_ptr<Attention> CreateAttention(const AttentionSpec& spec) override {
    return CreateCpuAttention(spec, kernels_, pool_);
  }

  void Embed(const Matrix& table, std::span<const int32_t> ids, WriteMode mode, Rows out) override {
    const auto* quantized = dynamic_cast<const PackedQuantized*>(&table);
    pool_.ForEach(static_cast<int>(ids.size()), table.num_cols(), [&](int i) {
      if (quantized) return quantized->view().ReadRow(ids[i], mode == WriteMode::kAdd, out.row(i));
      static_cast<const PackedMatrix&>(table).ReadRow(ids[i], mode, out.row(i));
    });
    CheckUnchanged(table);
  }

  void SelectRows(Rows x, std::span<const int32_t> indices, Rows out) override {
    for (int i = 0; i < std::ssize(indices); ++i) {
      std::memmove(out.row(i), x.row(indices[i]), x.num_cols * sizeof(float));
    }
  }

  void Normalize(const Norm& norm, Rows x, Rows out) override {
    pool_.ForEach(x.num_rows, x.num_cols, [&](int row) {
      for (int col = 0; col < x.num_cols; col += norm.size) {
        kernels_.normalize(norm.At(col), x.row(row) + col, out.row(row) + col);
      }
    });
  }

  void MatMul(Rows x, const Matrix& weights, const float* bias, WriteMode mode, Rows out) override {
    if (x.num_rows == 0 || weights.num_rows() == 0) return;
    const ProductOutput output{bias, mode, {out.data, x.num_rows, weights.num_rows(), out.stride}};
    if (const auto* quantized = dynamic_cast<const PackedQuantized*>(&weights)) {
      matmul_.Run(x, quantized->view(), output);
    } else {
      matmul_.Run(x, static_cast<const PackedMatrix&>(weights), output);
    }
    CheckUnchanged(weights);
  }

  void Activate(Activation activation, Rows x, Rows multiplier) override {
    pool_.ForEach(x.num_rows, x.num_cols, [&](int row) {
      const float* factors = multiplier.data != nullptr ? multiplier.row(row) : nullptr;
      kernels_.activate(activation, x.row(row), factors, x.num_cols);
    });
  }

  void Scale(float factor, Rows x, WriteMode mode, Rows out) override {
    pool_.ForEach(x.num_rows, x.num_cols, [&](int row) {
      kernels_.scale(factor, x.row(row), mode, out.row(row), x.num_cols);
    });
  }

  void SoftCap(float cap, Rows x) override {
    pool_.ForEach(x.num_rows, x.num_cols,
                  [&](int row) { kernels_.soft_cap(cap, x.row(row), x.num_cols); });
  }

 private:
  void CheckUnchanged(const Matrix& weights) const {
    if (!keeper_) return;
    const auto* quantized = dynamic_cast<const PackedQuantized*>(&weights);
    keeper_->CheckUnchanged(quantized ? quantized->view().data
                                      : static_cast<const PackedMatrix&>(weights).data());
  }

  const KernelTable& kernels_;
  ThreadPool pool_;
  MatMulRunner matmul_;
  WeightArena arena_;
  const std::shared_ptr<WeightStore> keeper_;
};

std::string NoSuchTarget(std::span<const KernelTable* const> candidates,
                         const std::string& target) {
  if (candidates.empty()) return "this processor lacks SSSE3, the least that the CPU kernels need";
  std::string problem = "this processor has no CPU target \"" + target + "\"; choose from:";
  for (const KernelTable* kernels : candidates) problem.append(" ").append(kernels->name);
  return problem;
}

}  // namespace

CpuBackendResult CreateCpuBackendFrom(std::span<const KernelTable* const> candidates,
                                      const CpuOptions& options) {
  const std::string num_threads = std::to_string(options.num_threads);
  if (options.num_threads < 1) {
    return {.problems = {"the number of threads is " + num_threads + "; use 1 or more"}};
  }
  CpuBackendResult result;
  for (const KernelTable* kernels : candidates) {
    if (!options.target.empty() && options.target != kernels->name) continue;
    CpuBackend trial(*kernels, 1, nullptr);
    if (const std::optional<std::string> fault = CheckAgainstReference(trial)) {
      result.problems.push_back(std::string(kernels->name) + " failed its check: " + *fault);
      continue;
    }
    try {
      result.backend = std::make_unique<CpuBackend>(*kernels, options.num_threads, options.keeper);
    } catch (const std::system_error& error) {
      result.problems.push_back("cannot start " + num_threads + " threads (" + error.what() +
                                "); use fewer");
    }
    return result;
  }
  if (result.problems.empty()) result.problems.push_back(NoSuchTarget(candidates, options.target));
  return result;
}

CpuBackendResult CreateCpuBackend(const CpuOptions& options) {
  return CreateCpuBackendFrom(SupportedKernels(), options);
}

}  // namespace kvrelay
