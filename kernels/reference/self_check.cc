#include "kernels/reference/self_check.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "kernels/kv_rewrite.h"
#include "kernels/reference/probe.h"
#include "kernels/reference/reference_backend.h"
#include "kernels/reference/reference_ops.h"

namespace kvrelay {
namespace {

// Runs the last chunk of a prompt together with a decode step, and then an edit. `dtype` is the
// KV's.
void RunAttentionExample(Probe& probe, DType dtype, DType activations = DType::kF32) {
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

  Backend& backend = probe.backend();
  const std::unique_ptr<KvStore> store = backend.CreateKvStore({1, 1, kDim, 16, dtype}, 5);
  AttentionSpec spec{kHeads, 1, kDim, 0.5F, {{probe.Noise(19), 1.25F}}};
  if (dtype == DType::kBF16) spec.score_cap = 2;
  const std::unique_ptr<Attention> attention = backend.CreateAttention(spec);
  attention->Plan(batch, *store);
  const Rows qkv = probe.NoiseRows(kRows, (kHeads + 2) * kDim, activations);
  attention->RotateAndStore(0, qkv);
  probe.Record("RotateAndStore", qkv);

  // Keys that differ in their last bit may be rounded differently when they are stored, so they are
  // replaced by values that are equal on every back end.
  store->Scatter({pages, 0, 0, kSlots}, DType::kF32, probe.Noise(2 * kSlots * kDim).data());
  attention->Plan(batch, *store);
  for (const int window : {0, 9}) {
    const Rows out = probe.NoiseRows(kRows, kHeads * kDim, activations);
    attention->Attend(0, window, qkv.Columns(0, kHeads * kDim), out);
    probe.Record("Attend in " + std::string(NameOf(dtype)), out);
  }

  const SlotMove move{.from = 5, .to = 4, .count = 2, .rotates = true};
  const KeyRotation rotations[] = {{5, 4}, {900, 5}};
  store->Rewrite({.old_pages = pages,
                  .new_pages = pages,
                  .moves = {&move, 1},
                  .rotations = rotations,
                  .attention = spec});
  std::vector<float> moved(size_t{2} * move.count * kDim);
  store->Gather({pages, 0, move.to, move.count}, DType::kF32, moved.data());
  probe.Record("Rewrite", std::move(moved));
}

struct AttentionTypes {
  DType queries;
  DType out;
};

// What models use: one with f32 weights, with bf16 or quantised weights, and with f16 weights.
constexpr AttentionTypes kAttentionTypes[] = {
    {DType::kF32, DType::kF32}, {DType::kBF16, DType::kBF16}, {DType::kF32, DType::kF16}};

// Runs a chunk of a prompt that has a few hundred earlier tokens, and then a decode step of two of
// its forks, as a graph if the back end has them. Two KV heads stand for any number.
void RunShapedAttention(Probe& probe, const AttentionSpec& model, KvGeometry geometry,
                        AttentionTypes types) {
  // Enough for a GPU to use its widest kernel, and to fill each of that kernel's tiles and one
  // again.
  constexpr int kMinPastSlots = 400, kMinQueries = 70;
  const int dim = model.head_dim, page_size = geometry.page_size;
  const int group_size = model.num_heads / model.num_kv_heads;
  const int num_rows = 2 + kMinQueries / group_size, num_slots = kMinPastSlots + num_rows;
  const int num_pages = (num_slots - 1) / page_size + 1;
  geometry = {1, std::min(2, model.num_kv_heads), dim, page_size, geometry.dtype};
  // This scale makes attention sharp, so that a misplaced slot shows.
  const AttentionSpec spec{.num_heads = geometry.num_heads * group_size,
                           .num_kv_heads = geometry.num_heads,
                           .head_dim = dim,
                           .score_scale = 8 / std::sqrt(static_cast<float>(dim)),
                           .score_cap = model.score_cap};
  std::vector<PageId> pages(size_t{2} * num_pages);
  for (int i = 0; i < std::ssize(pages); ++i) pages[i] = num_pages - 1 - i % num_pages;

  Backend& backend = probe.backend();
  const std::unique_ptr<KvStore> store = backend.CreateKvStore(geometry, num_pages);
  store->Scatter({pages, 0, 0, num_slots}, DType::kF32,
                 probe.Noise(2 * num_slots * geometry.num_heads * dim).data());
  const std::unique_ptr<Attention> attention = backend.CreateAttention(spec);
  attention->Reserve({num_rows, /*num_sequences=*/2, std::ssize(pages)});
  const std::vector<int32_t> positions(num_rows);
  const int32_t kv_indptr[] = {0, num_pages, 2 * num_pages};
  const int32_t last_page_len[] = {(num_slots - 1) % page_size + 1,
                                   (num_slots - 1) % page_size + 1};
  for (const std::vector<int32_t>& qo_indptr : {std::vector{0, num_rows}, {0, 1, 2}}) {
    const size_t num_sequences = qo_indptr.size() - 1;
    const PagedBatch batch = {std::span(positions).first(qo_indptr.back()), qo_indptr,
                              std::span(kv_indptr).first(num_sequences + 1),
                              std::span(pages).first(num_sequences * num_pages),
                              std::span(last_page_len).first(num_sequences)};
    const Rows queries = probe.NoiseRows(qo_indptr.back(), spec.num_heads * dim, types.queries);
    const Rows out = probe.NoiseRows(queries.num_rows, queries.num_cols, types.out);
    attention->Plan(batch, *store);
    const auto attend = [&] { attention->Attend(0, /*window=*/0, queries, out); };
    const std::unique_ptr<Graph> graph = num_sequences > 1 ? backend.Capture(attend) : nullptr;
    graph ? graph->Replay() : attend();
    probe.Record(num_sequences > 1 ? "attention for decode" : "attention for a prompt", out);
  }
}

// Runs a prompt that leaves a snapshot, and then a decode step of a fork from each of its states.
void RunRecurrenceExample(Probe& probe, DType activations = DType::kF32) {
  constexpr int kHeads = 2, kKeyDim = 19, kValueDim = 37, kTaps = 4;
  constexpr int kChannels = 2 * kKeyDim + kHeads * kValueDim;
  constexpr RecurrentShape kShape = {kHeads, kKeyDim, kValueDim, kTaps - 1, kChannels};
  const int32_t prompt_indptr[] = {0, 2}, step_indptr[] = {0, 1, 2};
  const StateRun prompt_runs[] = {{0, 4, kNoState, 1}, {4, 1, 1, 0}};
  const StateRun step_runs[] = {{0, 1, 0, 0}, {1, 1, 1, 2}};

  const std::unique_ptr<KvStore> states = probe.backend().CreateStateStore(kShape, 1, 3);
  const std::unique_ptr<Recurrence> recurrence = probe.backend().CreateRecurrence(kShape);
  const RecurrentWeights weights = {probe.NoiseRows(kChannels, kTaps), probe.NoiseRows(1, kHeads),
                                    probe.NoiseRows(1, kHeads)};
  for (const StateBatch& batch :
       {StateBatch{prompt_indptr, prompt_runs}, {step_indptr, step_runs}}) {
    const int num_rows = batch.runs.back().first_row + 1;
    const Rows channels = probe.NoiseRows(num_rows, kChannels, activations);
    const Rows gates = probe.NoiseRows(num_rows, 2 * kHeads, activations);
    const Rows out = probe.NoiseRows(num_rows, kHeads * kValueDim);
    recurrence->Plan(batch, *states);
    recurrence->Run(0, weights, channels, gates, out);
    // The outputs are so small that a GPU's tolerance would hide a fault in them.
    constexpr float kMagnifier = 20;
    probe.backend().Run(ScaleOp{kMagnifier, out, WriteMode::kOverwrite, out});
    probe.Record("Recurrence", out);
  }
}

void RunSamplerExample(Probe& probe) {
  constexpr int kVocab = 301;
  const SamplingParams params[] = {{.temperature = 0},
                                   {.top_p = 0.6F, .top_k = 99, .logit_bias = {{7, 2}}}};
  const SampleRequest requests[] = {{.row = 0, .params = &params[0], .num_logprobs = 0},
                                    {.row = 1, .params = &params[1], .num_logprobs = 0}};
  SampleResult results[2];
  probe.backend().CreateSampler(kVocab)->Sample(probe.NoiseRows(2, kVocab), requests, results);
  for (const SampleResult& result : results) {
    const TokenLogprob token = result.logprobs ? result.logprobs->sampled : TokenLogprob{-1, 0};
    probe.Record("Sample", std::vector{static_cast<float>(token.token), token.logprob});
  }
}

std::vector<Probe::Result> RunAllExamples(Backend& backend) {
  Probe probe(backend);
  RunOpExamples(probe);
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32, DType::kInt8, DType::kFp8}) {
    RunAttentionExample(probe, dtype);
  }
  RunRecurrenceExample(probe);
  RunSamplerExample(probe);
  return probe.results();
}

// Products with enough rows for each of a GPU's kernels. An input with gaps must be copied first.
void Run16BitProducts(Probe& probe) {
  constexpr int kOutputs = 19, kInputs = 32;
  constexpr std::pair<DType, WeightFormat> kWeights[] = {{DType::kBF16, WeightFormat::kAsStored},
                                                         {DType::kF16, WeightFormat::kAsStored},
                                                         {DType::kBF16, WeightFormat::kInt8}};
  for (const auto& [dtype, format] : kWeights) {
    const std::unique_ptr<Matrix> weights = probe.NoiseMatrix(dtype, format, kOutputs, kInputs);
    for (const auto& [num_rows, gap] : {std::pair(2, 0), {17, 1}, {65, 0}}) {
      const Rows x = probe.NoiseRows(num_rows, kInputs + gap, dtype).Columns(0, kInputs);
      const Rows bias = probe.NoiseRows(1, kOutputs);
      const Rows out =
          probe.NoiseRows(num_rows, kOutputs, dtype == DType::kF16 ? DType::kF32 : dtype);
      probe.Run(MatMulOp{x, weights.get(), bias, WriteMode::kOverwrite, out}, out,
                " of an input in " + std::string(NameOf(dtype)));
    }
  }
}

void Run16BitRowOps(Probe& probe) {
  constexpr int kRows = 3, kCols = 300;
  const auto noise = [&] { return probe.NoiseRows(kRows, kCols, DType::kBF16); };
  for (const int group_size : {kCols, kCols / 3}) {
    const Rows x = noise();
    probe.Run(NormalizeOp{.weight = probe.NoiseRows(1, group_size), .x = x, .out = x}, x);
  }
  const Rows activated = noise(), gated = noise(), selected = noise();
  probe.Run(ActivateOp{Activation::kSilu, activated, noise()}, activated);
  probe.Run(GateOp{gated, noise()}, gated);
  const int32_t indices[kRows] = {2, 0, 1};
  probe.Run(SelectRowsOp{noise(), indices, selected}, selected);
  const Rows stream = probe.NoiseRows(kRows, kCols);
  probe.Run(ScaleOp{3, noise(), WriteMode::kAdd, stream}, stream, " of an input in bf16");
}

// Experts with bf16 weights, for a decode step and for a prompt.
void Run16BitExperts(Probe& probe) {
  constexpr int kExperts = 2, kSize = 8;
  std::vector<std::unique_ptr<Matrix>> matrices;
  const auto add = [&](int num_rows) {
    matrices.push_back(probe.NoiseMatrix(DType::kBF16, WeightFormat::kAsStored, num_rows, kSize));
    return matrices.back().get();
  };
  const ExpertLayer layer{.routing = {kExperts, /*num_active=*/1},
                          .in = {add(2 * kSize), add(2 * kSize)},
                          .out = {add(kSize), add(kSize)}};
  const std::unique_ptr<ExpertMixer> mixer = probe.backend().CreateExpertMixer({layer});
  for (const int num_rows : {1, 9}) {
    const Rows x = probe.NoiseRows(num_rows, kSize), scores = probe.NoiseRows(num_rows, kExperts);
    const Rows out = probe.NoiseRows(num_rows, kSize, DType::kBF16);
    mixer->Mix(0, x, scores, out);
    probe.Record("Experts", out);
  }
}

std::vector<Probe::Result> Run16BitExamples(Backend& backend) {
  Probe probe(backend);
  Run16BitProducts(probe);
  Run16BitRowOps(probe);
  Run16BitExperts(probe);
  // Keys and values are copied to a cache of their own type, and converted for any other.
  for (const DType dtype : {DType::kBF16, DType::kInt8}) {
    RunAttentionExample(probe, dtype, /*activations=*/DType::kBF16);
  }
  RunRecurrenceExample(probe, /*activations=*/DType::kBF16);
  return probe.results();
}

// The most by which rounding to `dtype` changes an f32 value, as a share of it.
float RoundingErrorOf(DType dtype) {
  if (dtype == DType::kF32) return 0;
  return dtype == DType::kBF16 ? 0x1p-8F : 0x1p-11F;
}

std::optional<std::string> FindDisagreement(const std::vector<Probe::Result>& actual,
                                            const std::vector<Probe::Result>& expected,
                                            const std::string& source, float tolerance) {
  for (size_t r = 0; r < expected.size(); ++r) {
    for (size_t i = 0; i < expected[r].values.size(); ++i) {
      const float wanted = expected[r].values[i];
      const float got = actual[r].values[i];
      const float rounding = RoundingErrorOf(actual[r].dtype) * std::abs(wanted);
      if (std::abs(got - wanted) <= tolerance + rounding) continue;  // False for NaN.
      return actual[r].name + " gave " + std::to_string(got) + " at element " + std::to_string(i) +
             ", where " + source + " gives " + std::to_string(wanted);
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> CheckAgainstReference(Backend& backend, float tolerance) {
  static const std::vector<Probe::Result> expected = RunAllExamples(*CreateReferenceBackend());
  std::optional<std::string> fault =
      FindDisagreement(RunAllExamples(backend), expected, "the reference", tolerance);
  if (fault || !backend.takes_16_bit_activations()) return fault;
  static const std::vector<Probe::Result> expected_16_bit =
      Run16BitExamples(*CreateReferenceBackend());
  return FindDisagreement(Run16BitExamples(backend), expected_16_bit, "the reference", tolerance);
}

std::optional<std::string> CheckAttentionShape(Backend& backend, const AttentionSpec& spec,
                                               const KvGeometry& geometry, float tolerance) {
  const std::unique_ptr<Backend> reference = CreateReferenceBackend();
  Probe actual(backend), expected(*reference);
  for (const AttentionTypes& types : kAttentionTypes) {
    if (types.out != DType::kF32 && !backend.takes_16_bit_activations()) continue;
    for (Probe* probe : {&actual, &expected}) RunShapedAttention(*probe, spec, geometry, types);
  }
  return FindDisagreement(actual.results(), expected.results(), "the reference", tolerance);
}

std::optional<std::string> CheckEqualResults(Backend& backend, Backend& other) {
  return FindDisagreement(RunAllExamples(backend), RunAllExamples(other), other.name(),
                          /*tolerance=*/0);
}

}  // namespace kvrelay
