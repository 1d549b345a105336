// The contract of what only a device has: its sampler, 16-bit activations, graphs and staging
// buffers.
#include <cmath>
#include <functional>
#include <numeric>
#include <stdexcept>

#include "bench/random_model.h"
#include "common/runtime/layered_kv_store.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/host_sampler.h"
#include "kernels/reference/probe.h"
#include "kernels/reference/reference_backend.h"
#include "kernels/reference/self_check.h"
#include "tests/cuda/communicators.h"
#include "tests/kernels/backend_fixture.h"
#include "tests/kernels/recurrent_layer.h"

namespace kvrelay {
namespace {

class DeviceTest : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    backend_ = CreateCudaBackend(0).backend;  // Without the wrapper that copies tensors.
  }

  // host_sampler_test.cc holds the host's sampler to known distributions.
  void ExpectTheHostsDraws(std::vector<float> logits, int vocab_size,
                           const std::vector<SampleRequest>& draws) {
    const int num_rows = static_cast<int>(logits.size()) / vocab_size;
    std::vector<SampleResult> expected(draws.size()), actual(draws.size());
    HostSampler().Sample({logits.data(), num_rows, vocab_size, vocab_size}, draws, expected);
    const auto buffer = backend_->Upload(logits);
    backend_->CreateSampler(vocab_size)->Sample(buffer->View(num_rows, vocab_size), draws, actual);
    for (size_t i = 0; i < draws.size(); ++i) {
      SCOPED_TRACE(testing::Message() << "draw " << i << " among " << vocab_size);
      ASSERT_EQ(actual[i].token, expected[i].token);
      ASSERT_EQ(actual[i].logprobs.has_value(), expected[i].logprobs.has_value());
      if (!expected[i].logprobs) continue;
      std::vector<TokenLogprob>&ours = actual[i].logprobs->top, &theirs = expected[i].logprobs->top;
      ours.push_back(actual[i].logprobs->sampled);
      theirs.push_back(expected[i].logprobs->sampled);
      ASSERT_EQ(ours.size(), theirs.size());
      for (size_t k = 0; k < ours.size(); ++k) {
        EXPECT_EQ(ours[k].token, theirs[k].token);
        EXPECT_NEAR(ours[k].logprob, theirs[k].logprob, 1e-4);
      }
    }
  }
};

TEST_P(DeviceTest, DrawsTheHostsTokensUnderEveryFilterPenaltyAndMask) {
  for (const auto& [vocab_size, num_draws] : {std::pair{1, 2}, {7, 20}, {1000, 140}, {50257, 12}}) {
    std::vector<float> logits = Noise(3 * vocab_size, 6);
    for (int i = 0; i < vocab_size; ++i) logits[i] = std::round(logits[i]);  // ties, and both zeros
    std::vector<int32_t> tokens(40);
    for (int32_t& token : tokens) token = Below(vocab_size);
    const auto one_of = [&](std::vector<float> values) {
      return values[Below(std::ssize(values))];
    };
    // They allow nothing, one token, about half of the tokens, and all.
    std::vector<std::vector<uint32_t>> masks(4, std::vector<uint32_t>(NumMaskWords(vocab_size)));
    masks[1][tokens[0] / 32] = 1U << tokens[0] % 32;
    for (uint32_t& word : masks[2]) word = random_();
    std::ranges::fill(masks[3], ~0U);
    std::vector<SamplingParams> params(num_draws);
    std::vector<SampleRequest> draws;
    for (SamplingParams& each : params) {
      each = {.temperature = one_of({0, 0.3F, 1, 5}),
              .top_p = one_of({1, 1, 0.93F, 0.41F, 1e-30F}),
              .top_k = static_cast<int>(one_of({0, 0, 1, 5, 500})),
              .min_p = one_of({0, 0, 0.2F}),
              .repetition_penalty = one_of({1, 1, 1.7F}),
              .presence_penalty = one_of({0, 0, 2}),
              .frequency_penalty = one_of({0, 0, -1}),
              .seed = random_()};
      if (Below(3) == 0) each.logit_bias = {{Below(vocab_size), 9}};
      const SamplingPoint point{Below(3), tokens, 10,
                                std::span(tokens).first(Below(2) * Below(20))};
      draws.push_back({Below(3), &each, point,
                       Below(4) == 0 ? std::optional(Below(kMaxLogprobs + 1)) : std::nullopt});
      if (Below(9) == 0) draws.back().given = Below(vocab_size);
      if (Below(2) == 0) draws.back().point.allowed = masks[Below(2) == 0 ? 2 : Below(4)];
    }
    ExpectTheHostsDraws(logits, vocab_size, draws);
  }
}

TEST_P(DeviceTest, DrawsNothingFromLogitsThatAreNotFinite) {
  constexpr int kVocab = 5000;
  std::vector<float> logits = Noise(4 * kVocab);
  logits[17] = kNan;
  logits[2 * kVocab - 1] = INFINITY;
  logits[2 * kVocab] = -INFINITY;
  const SamplingParams params;
  ExpectTheHostsDraws(logits, kVocab,
                      {{0, &params, {}, 1}, {1, &params}, {2, &params}, {3, &params}});
}

// Three sequences of different lengths, prefilled and then decoded in batches of each size.
std::vector<float> Logits(Backend& backend, bool uses_graphs) {
  constexpr int kPageSize = 16, kSequences = 3;
  const auto model = CreateRandomModel(TinyShape(), WeightFormat::kAsStored, backend);
  const auto store = backend.CreateKvStore(model->info().Geometry(kPageSize, DType::kF16), 18);
  if (uses_graphs) {
    model->Reserve({.num_rows = 128, .num_sequences = kSequences, .num_pages = 18});
    model->CaptureGraphs(*store);
  }
  int lengths[kSequences] = {};
  std::vector<float> all;
  for (const std::vector<int>& counts :
       {std::vector{62, 15, 2}, {1, 1, 1}, {1}, {1, 1}, {1, 1, 1}}) {
    Batch batch(kPageSize);
    for (int s = 0; s < std::ssize(counts); ++s) {
      std::vector<Token> tokens(counts[s]);
      for (Token& token : tokens) token = (lengths[s]++ * 37 + s) % 1000;
      std::vector<PageId> pages;
      while (std::ssize(pages) * kPageSize < lengths[s])
        pages.push_back(kSequences * std::ssize(pages) + s);
      batch.Add(tokens, lengths[s] - counts[s], pages, /*wants_logits=*/true);
    }
    const std::span<const float> logits =
        model->Download(model->Forward(batch, *store, [](int) {}));
    all.insert(all.end(), logits.begin(), logits.end());
  }
  return all;
}

TEST_P(DeviceTest, ReplayedStepsFollowTheirBatchAndGiveTheReferencesLogits) {
  EXPECT_TRUE(Same(Logits(*backend_, /*uses_graphs=*/true),
                   Logits(*CreateReferenceBackend(), false), 0.003));
}

TEST_P(DeviceTest, TheStartUpCheckOfAttentionPassesForRealModelsHeads) {
  const std::pair<AttentionSpec, DType> models[] = {
      {{32, 8, 128}, DType::kBF16},
      {{14, 2, 64}, DType::kF16},
      {{71, 1, 64}, DType::kInt8},
      {{32, 8, 128}, DType::kFp8},
      {{8, 1, 512}, DType::kBF16},
      {{.num_heads = 8, .num_kv_heads = 4, .head_dim = 256, .score_cap = 50}, DType::kBF16}};
  for (const auto& [spec, dtype] : models) {
    EXPECT_EQ(CheckAttentionShape(*backend_, spec, {.page_size = 16, .dtype = dtype}, 0.015F),
              std::nullopt);
  }
}

// Runs `example` on the device and on the reference. What it records may differ by `tolerance`, and
// a 16-bit result also by one rounding to nearest.
void ExpectTheReferencesResults(Backend& device, double tolerance,
                                const std::function<void(Probe&)>& example) {
  const std::unique_ptr<Backend> reference = CreateReferenceBackend();
  Probe actual(device), expected(*reference);
  example(actual);
  example(expected);
  ASSERT_FALSE(actual.results().empty());
  for (size_t r = 0; r < actual.results().size(); ++r) {
    const auto& [name, values, dtype] = actual.results()[r];
    const double rounding = dtype == DType::kF32 ? 0 : dtype == DType::kF16 ? 0x1p-11 : 0x1p-8;
    for (size_t i = 0; i < values.size(); ++i) {
      const double wanted = expected.results()[r].values[i];
      ASSERT_NEAR(values[i], wanted, tolerance + rounding * std::abs(wanted))
          << name << ", result " << r << ", element " << i;
    }
  }
}

TEST_P(DeviceTest, RowOpsTakeEveryPairOfFloatTypesAtAnyAlignment) {
  ExpectTheReferencesResults(*backend_, 1e-5, [](Probe& probe) {
    constexpr int kRows = 3, kCols = 267;
    for (const DType first : kDTypes) {
      for (const DType second : kDTypes) {
        // The ops leave out the outer columns, which must stay as they are.
        const auto run = [&](auto make_op) {
          const Rows x = probe.NoiseRows(kRows, kCols + 2, first);
          const Rows out = probe.NoiseRows(kRows, kCols + 2, second);
          probe.Run(make_op(x.Columns(1, kCols), out.Columns(1, kCols)), out);
        };
        const int32_t indices[kRows] = {2, 2, 0};
        run([&](Rows x, Rows out) { return SelectRowsOp{x, indices, out}; });
        run([](Rows x, Rows out) { return ActivateOp{Activation::kGeluTanh, out, x}; });
        run([](Rows x, Rows out) { return GateOp{out, x}; });
        run([](Rows x, Rows out) { return GateOp{out, x.Columns(5, 1)}; });
        run([](Rows x, Rows out) { return ScaleOp{3, x, WriteMode::kAdd, out}; });
        run([](Rows /*x*/, Rows out) { return SoftCapOp{0.5F, out}; });
        for (const int group_size : {kCols, kCols / 3}) {
          const Rows weight = probe.NoiseRows(1, group_size);
          run([&](Rows x, Rows out) { return NormalizeOp{.weight = weight, .x = x, .out = out}; });
        }
      }
    }
  });
}

TEST_P(DeviceTest, AnOpRefuses16BitTensorsThatItsKernelWouldMisread) {
  Probe probe(*backend_);
  const Rows f32 = probe.NoiseRows(1, 8), bf16 = probe.NoiseRows(1, 8, DType::kBF16);
  const auto weights = probe.NoiseMatrix(DType::kF16, WeightFormat::kAsStored, 8, 8);
  const int32_t ids[] = {0};
  const Op ops[] = {
      NormalizeOp{.weight = bf16, .x = f32, .out = f32},
      EmbedOp{.table = weights.get(), .ids = ids, .out = bf16},
      MatMulOp{.x = bf16, .weights = weights.get(), .bias = bf16, .out = f32},
      MatMulOp{.x = f32, .weights = weights.get(), .out = bf16},
      MatMulOp{.x = f32, .weights = weights.get(), .out = probe.NoiseRows(1, 8, DType::kF16)}};
  for (const Op& op : ops) EXPECT_THROW(backend_->Run(op), std::logic_error) << &op - ops;
}

// Runs a prompt, and then a token whose slots are cut into several segments.
void AttendIn(Probe& probe, int dim, DType kv_type, DType query_type, DType out_type) {
  constexpr int kHeads = 4, kPageSize = 16, kPages = 14, kSlots = kPages * kPageSize;
  std::vector<PageId> pages(kPages);
  std::iota(pages.begin(), pages.end(), 0);
  const auto store = probe.backend().CreateKvStore({1, 1, dim, kPageSize, kv_type}, kPages);
  store->Scatter({pages, 0, 0, kSlots}, DType::kF32, probe.Noise(2 * kSlots * dim).data());
  const auto attention = probe.backend().CreateAttention({kHeads, 1, dim, 0.5F});
  for (const auto& [num_rows, num_pages] : {std::pair(18, 2), {1, kPages}}) {
    const std::vector<int32_t> positions(num_rows);
    const int32_t qo_indptr[] = {0, num_rows}, kv_indptr[] = {0, num_pages};
    const int32_t last_page_len[] = {kPageSize};
    const PagedBatch batch = {positions, qo_indptr, kv_indptr, std::span(pages).first(num_pages),
                              last_page_len};
    attention->Plan(batch, *store);
    // The extra column leaves every other row misaligned.
    const Rows queries = probe.NoiseRows(num_rows, kHeads * dim + 1, query_type);
    const Rows out = probe.NoiseRows(num_rows, kHeads * dim + 1, out_type);
    attention->Attend(0, /*window=*/0, queries.Columns(0, kHeads * dim),
                      out.Columns(0, kHeads * dim));
    probe.Record("Attend", out);
  }
}

TEST_P(DeviceTest, AttentionTakes16BitQueriesAndResults) {
  for (const auto& types : {std::pair(DType::kBF16, DType::kBF16),
                            {DType::kF16, DType::kF32},
                            {DType::kBF16, DType::kF16}}) {
    ExpectTheReferencesResults(*backend_, 1e-5, [&](Probe& probe) {
      AttendIn(probe, 13, DType::kF32, types.first, types.second);
    });
    // The tensor cores round weights that add up to 1 to f16, and no value exceeds 1.
    ExpectTheReferencesResults(*backend_, 0x1p-11, [&](Probe& probe) {
      AttendIn(probe, 64, DType::kF16, types.first, types.second);
    });
  }
}

TEST_P(DeviceTest, RopeRotates16BitRowsInPlaceAndStoresTheirKeysAndValues) {
  constexpr int kDim = 22, kRows = 3;
  const int32_t positions[kRows] = {5, 6, 7}, qo_indptr[] = {0, kRows}, kv_indptr[] = {0, 1};
  const int32_t last_page_len[] = {kRows};
  const PageId pages[] = {0};
  const PagedBatch batch = {positions, qo_indptr, kv_indptr, pages, last_page_len};
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    for (const DType kv_type : {dtype, DType::kF32}) {
      const auto rotate = [&](Probe& probe) {
        const auto store = probe.backend().CreateKvStore({1, 1, kDim, 16, kv_type}, 1);
        const auto attention = probe.backend().CreateAttention({2, 1, kDim, 1, {{probe.Noise(9)}}});
        const Rows qkv = probe.NoiseRows(kRows, 4 * kDim, dtype);
        attention->Plan(batch, *store);
        attention->RotateAndStore(0, qkv);
        probe.Record("RotateAndStore", qkv);
        std::vector<float> stored(2 * kRows * kDim);
        store->Gather({pages, 0, 0, kRows}, DType::kF32, stored.data());
        // The cache has the very keys and values that the rows are left with.
        const std::vector<float>& rows = probe.results().back().values;
        for (int i = 0; i < std::ssize(stored) && qkv.dtype == dtype; ++i) {
          const int row = i / kDim % kRows, head = 2 + i / kDim / kRows;
          ASSERT_EQ(stored[i], rows[(4 * row + head) * kDim + i % kDim]) << i;
        }
      };
      ExpectTheReferencesResults(*backend_, 1e-5, rotate);
    }
  }
}

// A worker does without graphs if it must, so the test above would pass without any.
TEST_P(DeviceTest, CapturesAGraph) {
  const auto buffer = backend_->Upload(Noise(4));
  const Rows rows = buffer->View(1, 4);
  EXPECT_NE(backend_->Capture([&] {
    backend_->Run(ScaleOp{2, rows, WriteMode::kOverwrite, rows});
  }),
            nullptr);
}

// Captures a recurrence of three rows for a prompt, if the back end has graphs. Returns the outputs
// of that prompt, of three forks, of a tree, and of more sequences than rows.
std::vector<float> RecurrentOutputs(Backend& backend) {
  constexpr RecurrentShape kShape = RecurrentShapeOf(1, 2, 9, 40);
  constexpr int kRows = 3;
  const std::pair<std::vector<int32_t>, std::vector<StateRun>> passes[] = {
      {{0, 1}, {{0, 3, kNoState, 0}}},
      {{0, 1, 2, 3}, {{0, 1, 0, 1}, {1, 1, 0, 2}, {2, 1, kNoState, 3}}},
      {{0, 5}, {{0, 0, 1, 4}, {0, 1, 1, 1}, {1, 1, 1, 5}, {2, 1, 1, 6}, {3, 0, 6, 0}}},
      {{0, 1, 2, 3, 4}, {{0, 1, 0, 0}, {1, 1, 4, 4}, {2, 1, 5, 5}, {3, 0, 2, 7}}},
      {{0, 1, 2}, {{0, 2, 7, 7}, {2, 1, 3, 3}}}};
  Probe probe(backend);
  const RecurrentWeights weights = {probe.NoiseRows(kShape.num_channels, 4), probe.NoiseRows(1, 2),
                                    probe.NoiseRows(1, 2)};
  const Rows channels = probe.NoiseRows(kRows, kShape.num_channels);
  const Rows gates = probe.NoiseRows(kRows, 4), out = probe.NoiseRows(kRows, 80);
  const auto states = backend.CreateStateStore(kShape, 2, 8);
  const auto recurrence = backend.CreateRecurrence(kShape);
  recurrence->Reserve({.num_rows = kRows, .num_sequences = 4});
  const auto run = [&] { recurrence->Run(1, weights, channels, gates, out); };
  std::unique_ptr<Graph> graph;
  std::vector<float> all;
  for (const auto& [run_indptr, runs] : passes) {
    const StateBatch batch = {run_indptr, runs};
    backend.Write(probe.Noise(kRows * kShape.num_channels), channels);
    recurrence->Plan(batch, *states);
    if (all.empty()) graph = backend.Capture(run);
    EXPECT_EQ(graph != nullptr, backend.accelerator() != nullptr);
    graph ? graph->Replay() : run();
    const std::span<const float> outputs = backend.Download(out);
    all.insert(all.end(), outputs.begin(), outputs.end());
  }
  return all;
}

TEST_P(DeviceTest, AReplayedRecurrenceFollowsAnyPlanWithAsManyRows) {
  EXPECT_TRUE(Same(RecurrentOutputs(*backend_), RecurrentOutputs(*CreateReferenceBackend()), 1e-6));
}

TEST_P(DeviceTest, AStagingBufferCarriesLayersOfDifferentHeadsAndRecurrentStates) {
  const std::unique_ptr<CommunicatorFactory> links = LoadLinksOrSkip(*backend_);
  if (!links) return;
  const LayerShape recurrent = {.recurrent = RecurrentShapeOf(1, 1, 3, 5)};
  KvGeometry geometry{.page_size = 4, .dtype = DType::kInt8};
  geometry.SetLayers({recurrent, {3, 7}, recurrent, {1, 10}, {3, 7}});
  const auto source = CreateKvStore(*backend_, {}, geometry, 8);
  const auto target = CreateKvStore(*backend_, {}, geometry, 8);
  const PageId from[] = {2, 0}, to[] = {1, 3};
  std::vector<KvSlots> sent, received;
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    const LayerShape shape = geometry.ShapeOf(layer);
    const int count = shape.is_recurrent() ? 1 : 6;
    sent.push_back({from, layer, 1, count});
    received.push_back({to, layer, 1, count});
    source->Scatter(sent.back(), DType::kF32,
                    Noise(count * shape.SlotBytes(DType::kF32) / 4).data());
  }
  const std::unique_ptr<StagingBuffer> staging = links->CreateStagingBuffer();
  staging->Plan(*source, sent, geometry.dtype, 1);
  staging->Gather();
  staging->Plan(*target, received, geometry.dtype, 1);
  staging->Scatter();
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    std::vector<std::byte> expected(sent[layer].count *
                                    geometry.ShapeOf(layer).SlotBytes(geometry.dtype)),
        actual = expected;
    source->Gather(sent[layer], geometry.dtype, expected.data());
    target->Gather(received[layer], geometry.dtype, actual.data());
    EXPECT_TRUE(actual == expected) << layer;
  }
}

TEST_P(DeviceTest, AStagingBufferCarriesChunksExactlyAndItsChecksumFollowsEveryOne) {
  const std::unique_ptr<CommunicatorFactory> links = LoadLinksOrSkip(*backend_);
  if (!links) return;
  const std::unique_ptr<StagingBuffer> staging = links->CreateStagingBuffer();
  const PageId from[] = {2, 0, 1}, to[] = {4, 3};
  for (const DType dtype : kKvDTypes) {
    const auto source = backend_->CreateKvStore({2, 3, 7, 4, dtype}, 3);
    const auto target = backend_->CreateKvStore({2, 3, 7, 9, dtype}, 5);
    const KvSlots sent[] = {{from, 1, 1, 11}, {from, 0, 3, 1}},
                  received[] = {{to, 1, 1, 11}, {to, 0, 3, 1}};
    staging->Plan(*source, sent, dtype, 1);
    uint64_t checksum = 0;
    for (const KvSlots& chunk : {sent[0], sent[1], sent[0]}) {
      source->Scatter(chunk, DType::kF32, Noise(2 * chunk.count * 3 * 7).data());
      staging->Gather();
      EXPECT_NE(std::exchange(checksum, staging->Checksum(0)), staging->Checksum(0));
    }
    staging->Plan(*target, received, dtype, 1);
    EXPECT_EQ(staging->Checksum(0), checksum);
    staging->Scatter();
    for (const int i : {0, 1}) {
      std::vector<std::byte> expected(sent[i].count * source->geometry().SlotBytes(dtype)),
          actual = expected;
      source->Gather(sent[i], dtype, expected.data());
      target->Gather(received[i], dtype, actual.data());
      EXPECT_TRUE(actual == expected) << NameOf(dtype);
    }
  }
}

KVRELAY_FOR_EACH_BACKEND(DeviceTest);

}  // namespace
}  // namespace kvrelay
