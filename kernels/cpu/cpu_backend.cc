#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <optional>
#include <system_error>

#include "kernels/cpu/cpu_attention.h"
#include "kernels/cpu/cpu_kv_store.h"
#include "kernels/cpu/cpu_recurrence.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/op_context.h"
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
  void* data() const override { return floats_.data(); }

 private:
  Scratch<float> floats_;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const KernelTable& kernels, const CpuOptions& options)
      : kernels_(kernels),
        activations_(options.activations),
        pool_(options.num_threads),
        matmul_(kernels_, pool_),
        arena_(pool_, options.shares_weights),
        weight_store_(options.weight_store) {
    if (options.emulates_fma && kernels.multiply_quantized_fused != nullptr) {
      kernels_.multiply_quantized = kernels.multiply_quantized_fused;
      kernels_.convolve = kernels.convolve_fused;
      kernels_.update_strip = kernels.update_strip_fused;
    }
    if (options.places_threads) pool_.SpreadOverCores();
  }

  std::string name() const override { return std::string("cpu-") + kernels_.name; }

  std::string numerics() const override {
    return activations_ == DType::kF32 ? std::string(kernels_.f32_family) + "-f32"
                                       : std::string(kernels_.bf16_family) + "-bf16";
  }

  std::unique_ptr<Buffer> Allocate(int64_t num_floats) override {
    return std::make_unique<CpuBuffer>(num_floats);
  }

  std::unique_ptr<Matrix> PackMatrix(std::span<const HostMatrix> parts) override {
    const PanelFormat format{kernels_.num_lanes, UnlessF32(kernels_.product_form)};
    if (weight_store_) return std::make_unique<PackedMatrix>(parts, format, *weight_store_, pool_);
    return std::make_unique<PackedMatrix>(parts, format, arena_, pool_);
  }

  std::unique_ptr<Matrix> PackQuantized(const QuantizedMatrix& weights) override {
    if (weight_store_) return std::make_unique<PackedQuantized>(weights, *weight_store_);
    return std::make_unique<PackedQuantized>(weights, arena_);
  }

  void FinishPacking() override { arena_.FinishModel(); }

  std::unique_ptr<KvStore> CreateKvStore(const KvGeometry& geometry, int num_pages) override {
    return std::make_unique<CpuKvStore>(geometry, num_pages);
  }

  std::unique_ptr<Attention> CreateAttention(const AttentionSpec& spec) override {
    return CreateCpuAttention(spec, kernels_, UnlessF32(kernels_.attention_form), pool_);
  }

  std::unique_ptr<Recurrence> CreateRecurrence(const RecurrentShape& shape) override {
    return CreateCpuRecurrence(shape, kernels_, pool_);
  }

 private:
  InputForm UnlessF32(InputForm bf16_form) const {
    return activations_ == DType::kF32 ? InputForm::kF32 : bf16_form;
  }

  CpuOpContext context() { return {pool_, matmul_, weight_store_.get()}; }

  void Execute(const Op& op) override { kernels_.run_op(op, context()); }

  void ExecuteFused(const Op& producer, const MatMulOp& product) override {
    const bool is_row_wise = kernels_.run_rows(producer, {});
    if (!is_row_wise) Execute(producer);
    context().Multiply(product, is_row_wise ? &producer : nullptr);
  }

  KernelTable kernels_;
  const DType activations_;
  ThreadPool pool_;
  MatMulRunner matmul_;
  WeightArena arena_;
  const std::shared_ptr<WeightStore> weight_store_;
};

// The table without optional instructions whose bits `kernels` claims to have, or null.
const KernelTable* PlainTwinOf(const KernelTable& kernels) {
  if (kernels.features == 0) return nullptr;
  for (const KernelTable* table : SupportedKernels()) {
    if (table->features == 0 && std::string_view(table->bf16_family) == kernels.bf16_family)
      return table;
  }
  return nullptr;
}

std::optional<std::string> CheckTarget(const KernelTable& kernels, DType activations) {
  CpuBackend exact(kernels, {.activations = DType::kF32});
  if (std::optional<std::string> fault = CheckAgainstReference(exact)) return fault;
  CpuBackend trial(kernels, {.activations = activations});
  // This also catches a processor whose optional instructions round in another way.
  if (const KernelTable* const plain = PlainTwinOf(kernels)) {
    CpuBackend twin(*plain, {.activations = activations});
    return CheckEqualResults(trial, twin);
  }
  // The reference rounds no inputs, so with bf16 ones a back end only comes close to it.
  constexpr float kBf16Tolerance = 0.1F;
  return activations == DType::kF32 ? std::nullopt : CheckAgainstReference(trial, kBf16Tolerance);
}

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
    if (const std::optional<std::string> fault = CheckTarget(*kernels, options.activations)) {
      result.problems.push_back(std::string(kernels->name) + " failed its check: " + *fault);
      continue;
    }
    try {
      result.backend = std::make_unique<CpuBackend>(*kernels, options);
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
