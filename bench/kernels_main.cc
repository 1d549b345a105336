// kvrelay-kernel-bench: each kernel alone, on one thread, under Google Benchmark. The shapes are
// those of a 135M model, unless a benchmark says otherwise. KVRELAY_CPU_TARGET picks the
// instruction set.
#include <benchmark/benchmark.h>

#include <cstdlib>
#include <numeric>
#include <random>

#include "common/base/check.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/model/batch.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/host_sampler.h"
#include "kernels/quantize.h"
#include "kernels/reference/noise_weights.h"

namespace kvrelay {
namespace {

constexpr int kHidden = 576;
constexpr int kMlp = 1536;
constexpr int kVocab = 49152;
constexpr int kHeads = 9;
constexpr int kKvHeads = 3;
constexpr int kHeadDim = 64;
constexpr int kLayers = 30;
constexpr int kPageSize = 16;
constexpr int kChunk = 256;
// Weights are cycled through this much memory, so that they come from beyond the caches.
constexpr int64_t kColdBytes = 128 << 20;

std::unique_ptr<Backend> MakeBackend() {
  const char* target = std::getenv("KVRELAY_CPU_TARGET");
  CpuBackendResult result =
      CreateCpuBackend({.target = target ? target : "", .activations = DType::kBF16});
  KVRELAY_CHECK(result.backend != nullptr);
  return std::move(result.backend);
}

std::vector<float> RandomFloats(int64_t count) {
  std::minstd_rand random(count);
  std::uniform_real_distribution<float> values(-1, 1);
  std::vector<float> result(count);
  for (float& value : result) value = values(random);
  return result;
}

struct RandomRows {
  RandomRows(Backend& backend, int num_rows, int num_cols)
      : buffer(backend.Upload(RandomFloats(int64_t{num_rows} * num_cols))),
        rows(buffer->View(num_rows, num_cols)) {}

  std::unique_ptr<Buffer> buffer;
  Rows rows;
};

void ReportRate(benchmark::State& state, const char* unit, double per_iteration) {
  state.counters[unit] = {per_iteration, benchmark::Counter::kIsIterationInvariantRate};
}

// Floats, unless there is an encoding.
struct WeightType {
  std::string_view name;
  DType dtype = DType::kF32;
  std::optional<BlockEncoding> encoding = std::nullopt;
};

// Equal matrices that take at least `min_bytes` together.
std::vector<std::unique_ptr<Matrix>> MakeMatrices(Backend& backend, WeightType type, int num_rows,
                                                  int num_cols, int64_t min_bytes) {
  const std::vector<float> floats = RandomFloats(int64_t{num_rows} * num_cols);
  std::vector<std::byte> stored(floats.size() * SizeOf(type.dtype));
  Convert(floats.data(), DType::kF32, stored.data(), type.dtype, floats.size());
  const HostMatrix parts[] = {{stored.data(), type.dtype, num_rows, num_cols}};
  const NoiseWeights quantized(type.encoding.value_or(kPlainInt8), num_rows, num_cols);

  std::vector<std::unique_ptr<Matrix>> matrices;
  do {
    matrices.push_back(type.encoding ? backend.PackQuantized(quantized.view())
                                     : backend.PackMatrix(parts));
  } while (std::ssize(matrices) * matrices[0]->size_bytes() < min_bytes);
  return matrices;
}

void MatMul(benchmark::State& state, WeightType type) {
  const int num_rows = state.range(0), num_inputs = state.range(1), num_outputs = state.range(2);
  const auto backend = MakeBackend();
  const auto matrices = MakeMatrices(*backend, type, num_outputs, num_inputs, kColdBytes);
  const RandomRows x(*backend, num_rows, num_inputs), out(*backend, num_rows, num_outputs);
  size_t iteration = 0;
  while (state.KeepRunning()) {
    const Matrix& weights = *matrices[iteration++ % matrices.size()];
    backend->Run(MatMulOp{x.rows, &weights, {}, WriteMode::kOverwrite, out.rows});
  }
  ReportRate(state, "flops", 2.0 * num_rows * num_inputs * num_outputs);
  ReportRate(state, "bytes", matrices[0]->size_bytes());
}

void Embed(benchmark::State& state, WeightType type) {
  constexpr int kTableRows = 4096;
  const auto backend = MakeBackend();
  const auto table = MakeMatrices(*backend, type, kTableRows, kHidden, /*min_bytes=*/0);
  const RandomRows out(*backend, kChunk, kHidden);
  std::vector<int32_t> ids(kChunk);
  for (int i = 0; i < kChunk; ++i) ids[i] = i * 997 % kTableRows;
  while (state.KeepRunning())
    backend->Run(EmbedOp{table[0].get(), ids, WriteMode::kOverwrite, out.rows});
  ReportRate(state, "rows", kChunk);
}

void QuantizeWeights(benchmark::State& state, WeightFormat format) {
  const std::vector<float> floats = RandomFloats(int64_t{kHidden} * kMlp);
  const HostMatrix parts[] = {{floats.data(), DType::kF32, kMlp, kHidden}};
  std::vector<std::byte> blocks(QuantizedShape(parts, format).size_bytes());
  while (state.KeepRunning()) Quantize(parts, format, blocks.data());
  ReportRate(state, "weights", floats.size());
}

void Normalize(benchmark::State& state, NormKind kind) {
  const auto backend = MakeBackend();
  const RandomRows x(*backend, kChunk, kHidden), out(*backend, kChunk, kHidden);
  const NormalizeOp op{kind, 1e-5F, x.rows.Slice(0, 1), {}, x.rows, out.rows};
  while (state.KeepRunning()) backend->Run(op);
  ReportRate(state, "elements", kChunk * kHidden);
}

// The op works in place, so each iteration first copies its input. SelectRows below times that
// copy.
void Activate(benchmark::State& state, std::optional<Activation> activation) {
  const auto backend = MakeBackend();
  const RandomRows fresh(*backend, kChunk, kMlp), x(*backend, kChunk, kMlp);
  std::vector<int32_t> all(kChunk);
  std::iota(all.begin(), all.end(), 0);
  while (state.KeepRunning()) {
    backend->Run(SelectRowsOp{fresh.rows, all, x.rows});
    if (activation) backend->Run(ActivateOp{*activation, x.rows, fresh.rows});
  }
  ReportRate(state, "elements", kChunk * kMlp);
}

void SelectRows(benchmark::State& state) { Activate(state, std::nullopt); }

// A pool whose every slot holds random KV.
struct FilledPool {
  FilledPool(DType dtype, int num_pages)
      : store(backend->CreateKvStore({kLayers, kKvHeads, kHeadDim, kPageSize, dtype}, num_pages)),
        pages(num_pages) {
    std::iota(pages.begin(), pages.end(), 0);
    const std::vector<float> kv = RandomFloats(int64_t{2} * kPageSize * kKvHeads * kHeadDim);
    for (int layer = 0; layer < kLayers; ++layer) {
      store->Scatter({pages, layer, 0, kPageSize}, DType::kF32, kv.data());
    }
    for (PageId page = 1; page < num_pages; ++page) store->CopyPage(0, page);
  }

  std::unique_ptr<Backend> backend = MakeBackend();
  std::unique_ptr<KvStore> store;
  std::vector<PageId> pages;
};

// Sequences of `context` tokens whose last `rows` are new. Forks share all pages but the last.
struct PlannedAttention {
  PlannedAttention(DType dtype, int num_sequences, int num_rows, int context, bool are_forks)
      : pool(dtype, context / kPageSize * (are_forks ? 1 : num_sequences) + num_sequences),
        qkv(*pool.backend, num_sequences * num_rows, (kHeads + 2 * kKvHeads) * kHeadDim) {
    const int num_pages = context / kPageSize;
    for (int s = 0; s < num_sequences; ++s) {
      std::vector<PageId> table(num_pages);
      std::iota(table.begin(), table.end(), are_forks ? 0 : s * num_pages);
      if (are_forks) table.back() = num_pages + s;
      batch.Add(std::vector<Token>(num_rows), context - num_rows, table, /*wants_logits=*/false);
    }
    attention->Plan(paged = batch.paged(), *pool.store);
  }

  FilledPool pool;
  RandomRows qkv;
  Batch batch{kPageSize};
  PagedBatch paged;
  std::unique_ptr<Attention> attention = pool.backend->CreateAttention(
      {kHeads, kKvHeads, kHeadDim, 0.125F, {{std::vector<float>(kHeadDim / 2, 0.01F)}}});
};

void Attend(benchmark::State& state, DType dtype) {
  const int num_sequences = state.range(0), num_rows = state.range(1), context = state.range(2);
  const bool are_forks = state.range(3) != 0;
  const PlannedAttention planned(dtype, num_sequences, num_rows, context, are_forks);
  const RandomRows out(*planned.pool.backend, num_sequences * num_rows, kHeads * kHeadDim);
  const Rows queries = planned.qkv.rows.Columns(0, kHeads * kHeadDim);
  int iteration = 0;
  while (state.KeepRunning())
    planned.attention->Attend(iteration++ % kLayers, 0, queries, out.rows);
  const double num_seen = context - (num_rows - 1) / 2.0;
  ReportRate(state, "flops", 4.0 * out.rows.num_rows * out.rows.num_cols * num_seen);
  ReportRate(
      state, "bytes",
      planned.pool.store->geometry().SlotBytes(dtype) * context * (are_forks ? 1 : num_sequences));
}

void RotateAndStore(benchmark::State& state, DType dtype) {
  const PlannedAttention planned(dtype, 1, kChunk, kChunk, /*are_forks=*/false);
  int iteration = 0;
  while (state.KeepRunning())
    planned.attention->RotateAndStore(iteration++ % kLayers, planned.qkv.rows);
  ReportRate(state, "rows", kChunk);
}

// One Gated DeltaNet layer of Qwen3.5-0.8B. Its 18 layers take turns, as in a model.
void Recur(benchmark::State& state) {
  constexpr int kRecurrentLayers = 18, kRecurrentHeads = 16, kDim = 128, kTaps = 4;
  constexpr RecurrentShape kShape = {kRecurrentHeads, kDim, kDim, kTaps - 1,
                                     3 * kRecurrentHeads * kDim};
  const int num_sequences = state.range(0), rows_each = state.range(1);
  const int num_rows = num_sequences * rows_each;
  const std::unique_ptr<Backend> backend = MakeBackend();
  const auto states = backend->CreateStateStore(kShape, kRecurrentLayers, num_sequences);
  const RandomRows conv(*backend, kShape.num_channels, kTaps), rates(*backend, 1, kRecurrentHeads);
  const RandomRows channels(*backend, num_rows, kShape.num_channels);
  const RandomRows gates(*backend, num_rows, 2 * kRecurrentHeads);
  const RandomRows out(*backend, num_rows, kRecurrentHeads * kDim);
  std::vector<int32_t> run_indptr(num_sequences + 1);
  std::iota(run_indptr.begin(), run_indptr.end(), 0);
  std::vector<StateRun> runs(num_sequences);
  for (int s = 0; s < num_sequences; ++s) runs[s] = {s * rows_each, rows_each, s, s};
  const StateBatch batch = {run_indptr, runs};
  const std::unique_ptr<Recurrence> recurrence = backend->CreateRecurrence(kShape);
  recurrence->Plan(batch, *states);
  const auto run = [&](int layer) {
    recurrence->Run(layer, {conv.rows, rates.rows, rates.rows}, channels.rows, gates.rows,
                    out.rows);
  };
  for (int layer = 0; layer < kRecurrentLayers; ++layer) run(layer);  // Faults the states in.
  for (int iteration = 0; state.KeepRunning(); ++iteration) run(iteration % kRecurrentLayers);
  ReportRate(state, "rows", num_rows);
  // A token multiplies each element four times, and adds to three of those products.
  ReportRate(state, "flops", 7.0 * kShape.matrix_floats() * num_rows);
}

constexpr int kMovedPages = 256;

// Between pages of `dtype` and host memory of the same type, as a hand-off moves them.
void MoveSlots(benchmark::State& state, DType dtype, bool gathers) {
  constexpr int kSlots = 512;
  const FilledPool pool(dtype, kMovedPages);
  std::vector<std::byte> host(kSlots * pool.store->geometry().SlotBytes(dtype));
  for (int iteration = 0; state.KeepRunning(); ++iteration) {
    const int first = iteration / kLayers * kSlots % (kMovedPages * kPageSize);
    const KvSlots slots{pool.pages, iteration % kLayers, first, kSlots};
    gathers ? pool.store->Gather(slots, dtype, host.data())
            : pool.store->Scatter(slots, dtype, host.data());
  }
  ReportRate(state, "bytes", host.size());
}

void CopyPage(benchmark::State& state) {
  const FilledPool pool(DType::kF16, kMovedPages);
  for (int iteration = 0; state.KeepRunning(); ++iteration) {
    pool.store->CopyPage(iteration % kMovedPages, (iteration + kMovedPages / 2) % kMovedPages);
  }
  ReportRate(state, "bytes", pool.store->geometry().PageBytes());
}

void Sample(benchmark::State& state, const SamplingParams& params) {
  std::vector<float> logits = RandomFloats(kVocab);
  for (float& logit : logits) logit *= 8;
  const std::vector<int32_t> tokens(kChunk);
  HostSampler sampler;
  while (state.KeepRunning()) KVRELAY_CHECK(sampler.Pick(logits, params, {0, tokens}));
}

template <typename Function, typename... Arguments>
auto* Register(const std::string& name, Function function, Arguments... arguments) {
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the library's registry owns it.
  return benchmark::RegisterBenchmark(name.c_str(), function, arguments...)
      ->Unit(benchmark::kMicrosecond);
}

void RegisterAll() {
  std::vector<WeightType> types = {{"f32"},
                                   {"f16", DType::kF16},
                                   {"bf16", DType::kBF16},
                                   {.name = "int8", .encoding = kPlainInt8},
                                   {.name = "int4", .encoding = kPlainInt4}};
  for (const auto& [name, encoding] : kExampleEncodings) {
    types.push_back({.name = name, .encoding = encoding});
  }
  for (const WeightType& type : types) {
    const std::string_view name = type.name;
    auto* products = Register(Cat("MatMul/", name), MatMul, type)->ArgNames({"rows", "in", "out"});
    for (const int num_rows : {1, 4, 16, kChunk}) {
      products->Args({num_rows, kHidden, 2 * int64_t{kMlp}})->Args({num_rows, kMlp, kHidden});
    }
    Register(Cat("Embed/", name), Embed, type);
  }
  for (const WeightFormat format : {WeightFormat::kInt8, WeightFormat::kInt4}) {
    Register(Cat("Quantize/", NameOf(format)), QuantizeWeights, format);
  }
  for (const DType dtype : kAllDTypes) {
    Register(Cat("Attend/", NameOf(dtype)), Attend, dtype)
        ->ArgNames({"sequences", "rows", "context", "forks"})
        ->Args({1, kChunk, 512, 0})
        ->Args({1, kChunk, 4096, 0})
        ->Args({1, 1, 4096, 0})
        ->Args({16, 1, 512, 0})
        ->Args({16, 1, 2048, 1});
    Register(Cat("RotateAndStore/", NameOf(dtype)), RotateAndStore, dtype);
    Register(Cat("Gather/", NameOf(dtype)), MoveSlots, dtype, true);
    Register(Cat("Scatter/", NameOf(dtype)), MoveSlots, dtype, false);
  }
  Register("Recurrence", Recur)
      ->ArgNames({"sequences", "rows"})
      ->Args({1, kChunk})
      ->Args({1, 1})
      ->Args({16, 1});
  Register("CopyPage", CopyPage);
  Register("SelectRows", SelectRows);
  Register("Normalize/rms", Normalize, NormKind::kRms);
  Register("Normalize/layer", Normalize, NormKind::kLayer);
  Register("Activate/silu", Activate, Activation::kSilu);
  Register("Activate/gelu", Activate, Activation::kGeluTanh);
  Register("Sample/greedy", Sample, SamplingParams{.temperature = 0});
  Register("Sample/plain", Sample, SamplingParams{});
  Register("Sample/top_k", Sample, SamplingParams{.top_k = 40});
  Register("Sample/top_p", Sample, SamplingParams{.top_p = 0.9F});
}

}  // namespace
}  // namespace kvrelay

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  kvrelay::RegisterAll();
  benchmark::AddCustomContext("backend", kvrelay::MakeBackend()->name());
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return 0;
}
