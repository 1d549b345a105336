#include "bench/gpu_rates.h"

#include <absl/strings/str_format.h>

#include <numeric>

#include "bench/engine_run.h"
#include "bench/random_model.h"
#include "bench/work.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "kernels/accelerator.h"
#include "kernels/communicator.h"
#include "kernels/cuda/cuda_backend.h"

namespace kvrelay {
namespace {

constexpr int kPageSize = 16;
constexpr int kRuns = 2;  // The best run is reported.
constexpr int64_t kChunkBytes = 1 << 20;
constexpr std::chrono::seconds kNcclTimeout(30);

KvGeometry GeometryOf(const DecoderConfig& config) {
  const AttentionConfig& attention = config.layers.front().attention;
  return {config.num_layers(), attention.num_kv_heads, attention.head_dim, kPageSize, DType::kF16};
}

void PrintRate(const std::string& what, double rate, const char* unit, double share,
               const char* of) {
  absl::PrintF("  %-44s %10.1f %-8s %3.0f%% of %s\n", what, rate, unit, 100 * share, of);
}

absl::Status PrintModelRates(const DecoderConfig& config, WeightFormat format,
                             const DeviceCeilings& ceilings) {
  const std::unique_ptr<Backend> backend = CreateCudaBackend(0).backend;
  if (!backend) throw std::bad_alloc();
  const std::unique_ptr<Model> model = CreateRandomModel(config, format, *backend);
  // For the 8B shape: prompts of 2,048 and 128 tokens, 32 new ones, and up to 128 sequences.
  const int num_long = config.max_context / 4, num_short = config.max_context / 64;
  const int num_new = std::max(2, num_short / 4), max_batch = num_short;
  const Workload workloads[] = {{num_long, num_new, 1},
                                {num_short, num_new, std::max(1, max_batch / 8)},
                                {num_short, num_new, max_batch / 2},
                                {num_short, num_new, max_batch}};
  const EngineOptions options{.budget = {.max_batch = max_batch, .prefill_chunk = num_long},
                              .overlaps = true};
  model->Reserve(options.LargestPass(model->info(), kPageSize));
  const int64_t num_pages =
      CeilDiv(num_long, kPageSize) + max_batch * (CeilDiv(num_short + num_new, kPageSize) + 1);
  const auto store = backend->CreateKvStore(GeometryOf(config), static_cast<int>(num_pages));
  Engine engine(*model, *store, options);
  KVRELAY_RETURN_IF_ERROR(engine.WarmUp());

  const std::string name(format == WeightFormat::kAsStored ? "bf16" : NameOf(format));
  for (const Workload& workload : workloads) {
    const int num_prompt = workload.num_prompt_tokens, batch_size = workload.batch_size;
    Rates best;
    for (int run = 0; run < kRuns; ++run) {
      KVRELAY_ASSIGN_OR_RETURN(const Rates rates, RunWorkload(engine, workload));
      best = {std::max(best.prefill_tokens_per_s, rates.prefill_tokens_per_s),
              std::max(best.decode_tokens_per_s, rates.decode_tokens_per_s)};
    }
    if (num_prompt == num_long) {
      const double flops =
          best.prefill_tokens_per_s / num_prompt * PrefillFlops(config, num_prompt);
      PrintRate(Cat(name, " prefill of ", num_prompt, " tokens"), best.prefill_tokens_per_s,
                "tokens/s", flops / ceilings.flops, "cuBLAS's peak");
    }
    const double step_bytes = DecodeBytes(config, model->info(), DType::kF16,
                                          num_prompt + num_new / 2, batch_size, /*num_shared=*/0);
    PrintRate(Cat(name, " decode, batch ", batch_size, " after ", num_prompt, " tokens"),
              best.decode_tokens_per_s, "tokens/s",
              best.decode_tokens_per_s / batch_size * step_bytes / ceilings.read_bytes_per_s,
              "the read bandwidth");
  }
  return absl::OkStatus();
}

// A pool on one device, and chunks of it that nearly fill a staging buffer.
struct SamplePool {
  SamplePool(Backend& backend, const DecoderConfig& config)
      : geometry(GeometryOf(config)),
        pages(config.max_context / kPageSize),
        store(backend.CreateKvStore(geometry, std::ssize(pages))) {
    std::iota(pages.begin(), pages.end(), 0);
    const int64_t slot_bytes = geometry.SlotBytes(geometry.dtype);
    const int count =
        static_cast<int>(std::min<int64_t>(config.max_context, kChunkBytes / slot_bytes));
    for (int layer = 0; layer < std::min(geometry.num_layers, 15); ++layer)
      chunks.push_back({pages, layer, 0, count});
    size_bytes = std::ssize(chunks) * count * slot_bytes;
  }

  // `move` takes all the chunks once.
  template <typename Move>
  void Print(const char* what, double ceiling, const char* of, Move move) const {
    constexpr int kRepeats = 16;
    move();
    const TimePoint start = Clock::now();
    for (int i = 0; i < kRepeats; ++i) move();
    const double rate =
        static_cast<double>(kRepeats * size_bytes) / ToSeconds(Clock::now() - start);
    PrintRate(what, rate / 1e9, "GB/s", rate / ceiling, of);
  }

  const KvGeometry geometry;
  std::vector<PageId> pages;
  const std::unique_ptr<KvStore> store;
  std::vector<KvSlots> chunks;
  int64_t size_bytes = 0;
};

void PrintHostRates(const SamplePool& pool, const DeviceCeilings& ceilings) {
  KvStore& store = *pool.store;
  const std::shared_ptr<char> host = store.LendStaging(kChunkBytes);
  pool.Print("KV from pages to pinned memory", ceilings.download_bytes_per_s, "the bus", [&] {
    for (const KvSlots& chunk : pool.chunks) store.Gather(chunk, DType::kF16, host.get());
  });
  pool.Print("KV from host memory to pages", ceilings.upload_bytes_per_s, "the bus", [&] {
    for (const KvSlots& chunk : pool.chunks) store.Scatter(chunk, DType::kF16, host.get());
  });
}

void PrintNcclRate(Backend& backend, const SamplePool& pool, const DecoderConfig& config,
                   const DeviceCeilings& ceilings) {
  const CudaBackendResult second = CreateCudaBackend(1);
  if (!second.backend) throw std::runtime_error(second.problem);
  const SamplePool target(*second.backend, config);
  const auto near = backend.accelerator()->CreateCommunicatorFactory(),
             far = second.backend->accelerator()->CreateCommunicatorFactory();
  const auto sent = near->CreateStagingBuffer(), received = far->CreateStagingBuffer();
  sent->Plan(*pool.store, pool.chunks, DType::kF16, 1);
  received->Plan(*target.store, target.chunks, DType::kF16, 1);
  const std::string invitation = near->Invite();
  const auto sender = near->Connect(invitation, /*sends=*/true),
             receiver = far->Connect(invitation, /*sends=*/false);
  const auto await = [&] {
    for (const TimePoint deadline = Clock::now() + kNcclTimeout; Clock::now() < deadline;) {
      const bool has_sent = sender->IsIdle(), has_received = receiver->IsIdle();
      if (has_sent && has_received) return;
    }
    throw std::runtime_error("it did not answer in time");
  };
  await();
  pool.Print("KV from pages to GPU 1's, over NCCL", ceilings.download_bytes_per_s,
             "the bus to the host", [&] {
               sent->Gather();
               const uint64_t checksum = sent->Checksum(0);
               sender->Post(*sent, 0);
               receiver->Post(*received, 0);
               await();
               if (received->Checksum(0) != checksum)
                 throw std::logic_error("a staging buffer arrived with the wrong checksum");
               received->Scatter();
             });
}

}  // namespace

absl::Status PrintGpuRates(const DecoderConfig& config) {
  const CudaBackendResult first = CreateCudaBackend(0);
  if (!first.backend) return absl::FailedPreconditionError(first.problem);
  // Products as wide as two hidden states, which for 8B is 512 MiB: far beyond the caches.
  const DeviceCeilings ceilings = first.backend->accelerator()->MeasureCeilings(
      int64_t{32} * config.hidden_size * config.hidden_size);
  absl::PrintF(
      "ceilings: %.1f TFLOP/s in bf16, %.0f GB/s of reads, %.1f GB/s to the host, %.1f GB/s from "
      "it\n",
      ceilings.flops / 1e12, ceilings.read_bytes_per_s / 1e9, ceilings.download_bytes_per_s / 1e9,
      ceilings.upload_bytes_per_s / 1e9);
  for (const WeightFormat format :
       {WeightFormat::kAsStored, WeightFormat::kInt8, WeightFormat::kInt4}) {
    try {
      KVRELAY_RETURN_IF_ERROR(PrintModelRates(config, format, ceilings));
    } catch (const std::bad_alloc&) {
      absl::PrintF("  with --weights %s the model does not fit\n", std::string(NameOf(format)));
    }
  }
  const SamplePool pool(*first.backend, config);
  PrintHostRates(pool, ceilings);
  try {
    PrintNcclRate(*first.backend, pool, config, ceilings);
  } catch (const std::runtime_error& error) {
    absl::PrintF("  NCCL was not measured: %s\n", error.what());
  }
  return absl::OkStatus();
}

}  // namespace kvrelay
