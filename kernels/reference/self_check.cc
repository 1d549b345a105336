#include "kernels/reference/self_check.h"

#include <cmath>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "kernels/kv_rewrite.h"
#include "kernels/reference/reference_backend.h"

namespace kvrelay {
namespace {

// Runs the ops on one back end and records what they give. The inputs are the same every time.
class Probe {
 public:
  struct Result {
    std::string op;
    std::vector<float> values;
  };

  static std::vector<Result> Run(Backend& backend) {
    Probe probe(backend);
    for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
      probe.RunMatrixOps(dtype, /*num_outputs=*/147, /*num_inputs=*/10);
      probe.RunMatrixOps(dtype, /*num_outputs=*/2, /*num_inputs=*/701);
      probe.RunAttention(dtype);
    }
    probe.RunAttention(DType::kInt8);
    probe.RunQuantizedOps(WeightFormat::kInt8);
    probe.RunQuantizedOps(WeightFormat::kInt4);
    probe.RunRowOps();
    probe.RunSampler();
    probe.RunScalings();
    return std::move(probe.results_);
  }

 private:
  explicit Probe(Backend& backend) : backend_(backend) {}

  // In [-1, 1).
  std::vector<float> Noise(int count) {
    std::vector<float> values(count);
    for (float& value : values) {
      state_ = state_ * 1664525 + 1013904223;
      value = static_cast<float>(state_ >> 8) * 0x1p-23F - 1;
    }
    return values;
  }

  Rows NoiseRows(int num_rows, int num_cols) {
    buffers_.push_back(backend_.Upload(Noise(num_rows * num_cols)));
    return {buffers_.back()->data(), num_rows, num_cols, num_cols};
  }

  void Record(std::string op, Rows rows) {
    const std::span<const float> values = backend_.Download(rows);
    results_.push_back({std::move(op), {values.begin(), values.end()}});
  }

  void RunMatrixOps(DType dtype, int num_outputs, int num_inputs) {
    std::vector<std::byte> stored(SizeOf(dtype) * num_outputs * num_inputs);
    Convert(Noise(num_outputs * num_inputs).data(), DType::kF32, stored.data(), dtype,
            num_outputs * num_inputs);
    const HostMatrix parts[] = {{stored.data(), dtype, num_outputs, num_inputs}};
    RunProducts(*backend_.PackMatrix(parts), NameOf(dtype));
  }

  void RunQuantizedOps(WeightFormat format) {
    const std::vector<float> values = Noise(83 * 41);
    const HostMatrix parts[] = {{values.data(), DType::kF32, 83, 41}};
    QuantizedMatrix weights = QuantizedShape(parts, format);
    std::vector<std::byte> bytes(weights.size_bytes());
    Quantize(parts, format, bytes.data());
    weights.data = bytes.data();
    RunProducts(*backend_.PackQuantized(weights), NameOf(format));
  }

  void RunProducts(const Matrix& weights, std::string_view type) {
    const std::string suffix = " in " + std::string(type);
    const int num_outputs = weights.num_rows(), num_inputs = weights.num_cols();
    const float* bias = NoiseRows(1, num_outputs).data;
    for (const int num_rows : {1, 2, 3, 5, 23, 47, 65}) {
      const Rows out = NoiseRows(num_rows, num_outputs);
      backend_.MatMul(NoiseRows(num_rows, num_inputs), weights, bias, WriteMode::kAdd, out);
      Record("MatMul of " + std::to_string(num_rows) + " rows" + suffix, out);
    }

    const int32_t ids[] = {num_outputs - 1, 0, num_outputs / 2};
    const Rows embedded = NoiseRows(3, num_inputs);
    backend_.Embed(weights, ids, WriteMode::kAdd, embedded);
    Record("Embed" + suffix, embedded);
  }

  // A prompt's last chunk and a decode step, over KV that was scattered in.
  void RunAttention(DType dtype) {
    constexpr int kHeads = 3;
    constexpr int kDim = 80;
    constexpr int kRows = 5;
    constexpr int kSlots = 70;
    const int32_t positions[kRows] = {66, 67, 68, 69, 18};
    const int32_t qo_indptr[] = {0, 4, kRows};
    const int32_t kv_indptr[] = {0, 5, 7};
    const PageId pages[] = {3, 0, 4, 1, 2, 3, 0};
    const int32_t last_page_len[] = {6, 3};
    const PagedBatch batch = {positions, qo_indptr, kv_indptr, pages, last_page_len};

    const std::unique_ptr<KvStore> store = backend_.CreateKvStore({1, 1, kDim, 16, dtype}, 5);
    AttentionSpec spec{kHeads, 1, kDim, 0.5F, {{Noise(19), 1.25F}}};
    if (dtype == DType::kBF16) spec.score_cap = 2;
    const std::unique_ptr<Attention> attention = backend_.CreateAttention(spec);
    attention->Plan(batch, *store);
    const Rows qkv = NoiseRows(kRows, (kHeads + 2) * kDim);
    attention->RotateAndStore(0, qkv);
    Record("RotateAndStore", qkv);

    // Keys that differ in their last bit may round apart, so these replace them.
    store->Scatter({pages, 0, 0, kSlots}, DType::kF32, Noise(2 * kSlots * kDim).data());
    attention->Plan(batch, *store);
    for (const int window : {0, 9}) {
      const Rows out = NoiseRows(kRows, kHeads * kDim);
      attention->Attend(0, window, qkv.Columns(0, kHeads * kDim), out);
      Record("Attend in " + std::string(NameOf(dtype)), out);
    }

    const SlotMove move{.from = 5, .to = 4, .count = 2, .turns = true};
    const KeyTurn turns[] = {{5, 4}, {900, 5}};
    store->Rewrite({.old_pages = pages,
                    .new_pages = pages,
                    .moves = {&move, 1},
                    .turns = turns,
                    .attention = spec});
    results_.push_back({"Rewrite", std::vector<float>(size_t{2} * move.count * kDim)});
    store->Gather({pages, 0, move.to, move.count}, DType::kF32, results_.back().values.data());
  }

  void RunRowOps() {
    constexpr int kSize = 37;
    for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
      const Rows x = NoiseRows(2, 2 * kSize);
      backend_.Normalize({kind, 1e-5F, kSize, NoiseRows(1, kSize).data, NoiseRows(1, kSize).data},
                         x, x);
      Record("Normalize", x);
    }
    for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
      const Rows x = NoiseRows(2, kSize);
      backend_.Activate(activation, x, NoiseRows(2, kSize));
      Record("Activate", x);
    }
    const int32_t indices[] = {2, 0};
    const Rows selected = NoiseRows(2, kSize);
    backend_.SelectRows(NoiseRows(3, kSize), indices, selected);
    Record("SelectRows", selected);
  }

  void RunScalings() {
    constexpr int kSize = 37;
    const Rows x = NoiseRows(2, kSize);
    backend_.Scale(3, NoiseRows(2, kSize), WriteMode::kAdd, x);
    Record("Scale", x);
    backend_.SoftCap(2, x);
    Record("SoftCap", x);
  }

  void RunSampler() {
    constexpr int kVocab = 301;
    const SamplingParams params[] = {{.temperature = 0},
                                     {.top_p = 0.6F, .top_k = 99, .logit_bias = {{7, 2}}}};
    const SampleRequest draws[] = {{0, &params[0], {}, /*num_logprobs=*/0}, {1, &params[1], {}, 0}};
    SampleResult drawn[2];
    backend_.CreateSampler(kVocab)->Sample(NoiseRows(2, kVocab), draws, drawn);
    for (const SampleResult& each : drawn) {
      const TokenLogprob token = each.logprobs ? each.logprobs->sampled : TokenLogprob{-1, 0};
      results_.push_back({"Sample", {static_cast<float>(token.token), token.logprob}});
    }
  }

  Backend& backend_;
  uint32_t state_ = 1;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  std::vector<Result> results_;
};

}  // namespace

std::optional<std::string> CheckAgainstReference(Backend& backend, float tolerance) {
  static const std::vector<Probe::Result> expected = Probe::Run(*CreateReferenceBackend());
  const std::vector<Probe::Result> actual = Probe::Run(backend);
  for (size_t r = 0; r < expected.size(); ++r) {
    for (size_t i = 0; i < expected[r].values.size(); ++i) {
      const float wanted = expected[r].values[i];
      const float got = actual[r].values[i];
      if (std::abs(got - wanted) <= tolerance) continue;  // false for NaN
      return actual[r].op + " gave " + std::to_string(got) + " at element " + std::to_string(i) +
             ", where the reference gives " + std::to_string(wanted);
    }
  }
  return std::nullopt;
}

}  // namespace kvrelay
