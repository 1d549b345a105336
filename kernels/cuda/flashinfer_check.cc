#include "kernels/cuda/flashinfer_check.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <exception>
#include <string_view>
#include <vector>

#include "kernels/accelerator.h"
#include "kernels/cuda/flashinfer_prompts.h"
#include "kernels/reference/probe.h"

namespace kvrelay::cuda {
namespace {

// A decode step, a chunk with a history, and a new prompt. FlashInfer takes the last two. Their
// pages run backwards through the pool, with an unused one between each two.
class ExampleBatch {
 public:
  ExampleBatch(const AttentionShape& shape, int num_processors) : page_size_(shape.page_size) {
    const int rows_to_fill = static_cast<int>(
        DivideUp(int64_t{num_processors} * kFlashInferTileQueries, shape.num_heads));
    Add(/*num_past=*/36, /*num_rows=*/1);
    Add(/*num_past=*/203, std::max(rows_to_fill, FlashInferPrompts::kMinRows) + 3);
    Add(/*num_past=*/0, FlashInferPrompts::kMinRows + 1);
    for (int i = kv_indptr_.back(); i > 0; --i) pages_.push_back(2 * i - 1);
    positions_.resize(qo_indptr_.back());
  }

  PagedBatch view() const { return {positions_, qo_indptr_, kv_indptr_, pages_, last_page_len_}; }
  int num_sequences() const { return static_cast<int>(num_past_.size()); }
  int num_rows() const { return qo_indptr_.back(); }
  int num_pool_pages() const { return 2 * kv_indptr_.back(); }
  int NumPast(int s) const { return num_past_[s]; }
  int NumSlots(int s) const { return num_past_[s] + qo_indptr_[s + 1] - qo_indptr_[s]; }
  std::span<const PageId> PagesOf(int s) const {
    return std::span(pages_).subspan(kv_indptr_[s], kv_indptr_[s + 1] - kv_indptr_[s]);
  }

 private:
  void Add(int num_past, int num_rows) {
    if ((num_past + num_rows) % page_size_ == 0) ++num_past;  // Leaves room after the last slot.
    const int last_slot = num_past + num_rows - 1;
    num_past_.push_back(num_past);
    qo_indptr_.push_back(qo_indptr_.back() + num_rows);
    kv_indptr_.push_back(kv_indptr_.back() + last_slot / page_size_ + 1);
    last_page_len_.push_back(last_slot % page_size_ + 1);
  }

  const int page_size_;
  std::vector<int32_t> num_past_, positions_, last_page_len_;
  std::vector<int32_t> qo_indptr_ = {0}, kv_indptr_ = {0};
  std::vector<PageId> pages_;
};

// Attends without a window and with one. Every slot that no row may read holds NaN.
std::vector<Probe::Result> RunExampleBatch(Backend& backend, const AttentionShape& shape) {
  constexpr int kWindow = 75;
  const ExampleBatch example(shape, backend.accelerator()->memory().num_processors);
  const int slot_floats = 2 * shape.num_kv_heads * shape.head_dim;
  const std::unique_ptr<KvStore> store =
      backend.CreateKvStore({1, shape.num_kv_heads, shape.head_dim, shape.page_size, shape.dtype},
                            example.num_pool_pages());
  const auto spoil = [&](std::span<const PageId> pages, int num_slots) {
    const std::vector<float> nans(static_cast<size_t>(num_slots) * slot_floats, NAN);
    if (num_slots > 0) store->Scatter({pages, 0, 0, num_slots}, DType::kF32, nans.data());
  };
  std::vector<PageId> pool(example.num_pool_pages());
  for (int page = 0; page < std::ssize(pool); ++page) pool[page] = page;
  spoil(pool, example.num_pool_pages() * shape.page_size);
  Probe probe(backend);
  for (int s = 0; s < example.num_sequences(); ++s) {
    store->Scatter({example.PagesOf(s), 0, 0, example.NumSlots(s)}, DType::kF32,
                   probe.Noise(example.NumSlots(s) * slot_floats).data());
  }

  // This scale makes attention sharp, so that a misplaced slot shows.
  const std::unique_ptr<Attention> attention =
      backend.CreateAttention({shape.num_heads, shape.num_kv_heads, shape.head_dim,
                               8 / std::sqrt(static_cast<float>(shape.head_dim))});
  const PagedBatch batch = example.view();
  const auto attend = [&](int window, const char* name) {
    const Rows queries = probe.NoiseRows(example.num_rows(), shape.num_heads * shape.head_dim);
    const Rows out = probe.NoiseRows(queries.num_rows, queries.num_cols);
    attention->Plan(batch, *store);
    attention->Attend(0, window, queries, out);
    probe.Record(name, out);
  };
  attend(/*window=*/0, "attention");
  for (int s = 0; s < example.num_sequences(); ++s) {
    spoil(example.PagesOf(s), std::max(0, example.NumPast(s) + 1 - kWindow));
  }
  attend(kWindow, "attention in a window");
  return probe.results();
}

std::optional<std::string> DescribeDifference(const std::vector<Probe::Result>& theirs,
                                              const std::vector<Probe::Result>& ours,
                                              float tolerance) {
  for (size_t r = 0; r < ours.size(); ++r) {
    const auto [got, wanted] = std::ranges::mismatch(
        theirs[r].values, ours[r].values,
        [&](float a, float b) { return std::abs(a - b) <= tolerance; });  // False for NaN.
    if (got == theirs[r].values.end()) continue;
    return ours[r].name + " gave " + std::to_string(*got) + " at element " +
           std::to_string(got - theirs[r].values.begin()) + ", where our kernel gives " +
           std::to_string(*wanted);
  }
  return std::nullopt;
}

// After a fault inside a kernel, every later call of the process on that device fails.
bool IsDeviceUsable(Backend& backend) {
  try {
    backend.Finish();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

bool WantsFlashInfer(bool would_displace_warpgroups) {
  if (FlashInferVersion() == nullptr) return false;
  const char* const variable = std::getenv("KVRELAY_FLASHINFER");
  const std::string_view asked = variable == nullptr ? "" : variable;
  // Any other value counts as `off`, so that `0` or `no` does what it was meant to.
  return asked == "always" || ((asked.empty() || asked == "auto") && !would_displace_warpgroups);
}

std::optional<std::string> CheckFlashInfer(Backend& backend, KernelFeatures& features,
                                           const AttentionShape& shape, float tolerance,
                                           CudaWarner warn) {
  auto& passed = features.flashinfer_shapes;
  const auto entry = std::ranges::find(passed, AttentionShape{});
  if (entry == passed.end() || std::ranges::count(passed, shape) > 0) return std::nullopt;

  // The example grows with the device, and would take the reference back end too long.
  const std::vector<Probe::Result> ours = RunExampleBatch(backend, shape);
  *entry = shape;
  std::optional<std::string> fault;
  try {
    fault = DescribeDifference(RunExampleBatch(backend, shape), ours, tolerance);
  } catch (const std::exception& error) {
    fault = error.what();
  }
  if (!fault) return std::nullopt;
  *entry = {};
  if (!IsDeviceUsable(backend)) {
    return "FlashInfer's kernel left the device unusable (" + *fault +
           "); set KVRELAY_FLASHINFER=off to start without it";
  }
  if (warn) warn("not using FlashInfer's kernel for prompts, which failed its check: " + *fault);
  return std::nullopt;
}

}  // namespace kvrelay::cuda
