// kvrelay-bench: the engine's speed, beside the machine's ceilings as measured in the same run.
#include <absl/strings/str_format.h>

#include <algorithm>
#include <iostream>

#include "bench/engine_run.h"
#include "bench/median.h"
#include "bench/program.h"
#include "bench/work.h"
#include "common/base/json.h"
#include "common/base/units.h"
#include "common/model/load.h"
#include "common/worker/devices.h"
#include "common/worker/fetch_model.h"
#include "common/worker/placement.h"
#include "kernels/accelerator.h"
#include "kernels/cpu/ceilings.h"

namespace kvrelay {
namespace {

constexpr int64_t kCeilingBytes = 512 << 20;

struct BenchOptions {
  WorkerOptions worker;
  Workload workload;
  int num_repeats = 3;
  bool json = false;
};

std::vector<Flag> BenchFlags(BenchOptions& o) {
  std::vector<Flag> flags = SomeWorkerFlags(
      o.worker, {"model", "device", "weights", "weight-cache", "threads", "cpu-target",
                 "activations", "kv-dtype", "kv-layout", "page-size", "prefill-chunk"});
  flags.insert(
      flags.end(),
      {IntFlag("prompt", o.workload.num_prompt_tokens, 1, 1 << 24, "Tokens in each prompt"),
       IntFlag("generate", o.workload.num_new_tokens, 0, 1 << 24, "Decode steps"),
       IntFlag("batch", o.workload.batch_size, 1, 4096, "Sequences"),
       SwitchFlag("forks", o.workload.is_forked, "Fork the batch from one prompt"),
       IntFlag("repeat", o.num_repeats, 1, 1000, "Runs to take the median of"),
       SwitchFlag("json", o.json, "Print one JSON object")});
  return flags;
}

// The type in which the CPU's products take their inputs.
DType InputTypeOf(const WorkerOptions& worker, const StoredModel& model) {
  if (model.is_quantized) return DType::kInt8;
  return model.HasBf16Weights() ? worker.CpuActivations() : DType::kF32;
}

// Rates are medians. Ceilings are the best seen, so that a noisy moment cannot flatter a share.
absl::StatusOr<Json> Measure(const BenchOptions& options, Engine& engine,
                             const DecoderConfig& config, DType inputs, Accelerator* device) {
  const Workload& workload = options.workload;
  std::vector<double> prefill_rates, decode_rates;
  double fma_peak = 0, bandwidth = 0;
  const CpuOptions cpu{options.worker.num_threads, options.worker.cpu_target};
  std::string_view instruction = "cuBLAS";
  for (int i = 0; i < options.num_repeats; ++i) {
    DeviceCeilings now;
    if (device) {
      now = device->MeasureCeilings(kCeilingBytes);
    } else {
      const ArithmeticPeak peak = MeasureArithmeticPeak(cpu, inputs);
      instruction = peak.instruction;
      now = {peak.flops, MeasureReadBandwidth(cpu.num_threads)};
    }
    fma_peak = std::max(fma_peak, now.flops);
    bandwidth = std::max(bandwidth, now.read_bytes_per_s);
    KVRELAY_ASSIGN_OR_RETURN(const Rates rates, RunWorkload(engine, workload));
    prefill_rates.push_back(rates.prefill_tokens_per_s);
    decode_rates.push_back(rates.decode_tokens_per_s);
  }
  const double prefill = Median(prefill_rates), decode = Median(decode_rates);
  const int num_past = workload.num_prompt_tokens + workload.num_new_tokens / 2;
  const int num_shared = workload.is_forked ? workload.num_prompt_tokens : 0;
  const double step_bytes = DecodeBytes(config, engine.model_info(), options.worker.kv_dtype,
                                        num_past, workload.batch_size, num_shared);
  const double prompt_flops = PrefillFlops(config, workload.num_prompt_tokens);
  return Json{
      {"prefill_tokens_per_s", prefill},
      {"decode_tokens_per_s", decode},
      {"peak_instruction", instruction},
      {"fma_peak_flops", fma_peak},
      {"read_bytes_per_s", bandwidth},
      {"prefill_share_of_fma", prefill / workload.num_prompt_tokens * prompt_flops / fma_peak},
      {"decode_share_of_fma", decode * DecodeFlops(config, num_past) / fma_peak},
      {"decode_share_of_bandwidth", decode / workload.batch_size * step_bytes / bandwidth}};
}

void PrintTable(const BenchOptions& options, const Json& result) {
  const auto get = [&](const char* key) { return result[key].get<double>(); };
  const Workload& workload = options.workload;
  absl::PrintF("%s on %s with --threads %d: %d x (%d + %d) tokens%s, median of %d\n",
               options.worker.model, result["backend"].get<std::string>(),
               options.worker.num_threads, workload.batch_size, workload.num_prompt_tokens,
               workload.num_new_tokens, workload.is_forked ? ", forked" : "", options.num_repeats);
  absl::PrintF("  ceilings %8.1f GFLOP/s of %s, %.1f GB/s of reads\n", get("fma_peak_flops") / 1e9,
               result["peak_instruction"].get<std::string>(), get("read_bytes_per_s") / 1e9);
  absl::PrintF("  prefill  %8.1f tokens/s, %.0f%% of that peak\n", get("prefill_tokens_per_s"),
               100 * get("prefill_share_of_fma"));
  absl::PrintF("  decode   %8.1f tokens/s, %.0f%% of that peak, %.0f%% of the read bandwidth\n",
               get("decode_tokens_per_s"), 100 * get("decode_share_of_fma"),
               100 * get("decode_share_of_bandwidth"));
}

// Writes the first pages and recurrent states of a pool, which are those that it gives out first.
void MakeResident(KvStore& store, int num_pages, int num_states) {
  const KvGeometry& geometry = store.geometry();
  for (PageId page = 0; page < num_pages; ++page) {
    if (!geometry.layout.has_extents()) store.CopyPage(page, page);
    if (store.window_store()) store.window_store()->CopyPage(page, page);
  }
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    const std::vector<float> zeros(geometry.ShapeOf(layer).recurrent.num_floats());
    for (StateId state = 0; !zeros.empty() && state < num_states; ++state) {
      store.Scatter({{&state, 1}, layer, 0, 1}, DType::kF32, zeros.data());
    }
  }
}

absl::Status Bench(BenchOptions options) {
  WorkerOptions& worker = options.worker;
  const Workload& workload = options.workload;
  KVRELAY_ASSIGN_OR_RETURN(std::unique_ptr<Backend> created, CreateBackend(worker));
  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path path, FetchModel(worker.model));
  KVRELAY_ASSIGN_OR_RETURN(const StoredModel stored, OpenModel(path, worker.load));
  KVRELAY_ASSIGN_OR_RETURN(const PlacedModel placed,
                           PlaceModel(path, worker, std::move(created), CreateBackend));
  Backend* const backend = placed.backend.get();
  Model* const model = placed.model.get();
  const DecoderConfig& config = stored.config;
  worker = placed.options;

  const int num_tokens = workload.num_prompt_tokens + workload.num_new_tokens;
  if (num_tokens > config.max_context) {
    return InvalidArgument("--prompt and --generate add up to ", num_tokens,
                           " tokens, and the model's limit is ", config.max_context);
  }
  const KvGeometry geometry = model->info().Geometry(worker.page_size, worker.kv_dtype);
  const bool shares = workload.is_forked && worker.kv_layout == KvLayout::kPaged;
  const int num_shared_pages = shares ? workload.num_prompt_tokens / worker.page_size : 0;
  // The scheduler admits a prompt only with a spare page.
  const int64_t num_own_pages =
      std::max(CeilDiv(num_tokens, worker.page_size),
               CeilDiv(workload.num_prompt_tokens, worker.page_size) + 1) -
      num_shared_pages;
  const int64_t num_kv_pages = num_shared_pages + workload.batch_size * num_own_pages;
  // In a hybrid, each sequence has a state, and room for a snapshot of it as in a worker.
  const int64_t num_pages = num_kv_pages + 2 * workload.batch_size * geometry.PagesPerState();
  worker.engine.budget.max_batch = worker.engine.max_requests = workload.batch_size;
  Accelerator* const device = backend->accelerator();
  if (device) model->Reserve(worker.engine.LargestPass(model->info(), worker.page_size));
  const int64_t room =
      device ? device->memory().free - 2 * kCeilingBytes : worker.resources.memory_bytes;
  if (num_pages * geometry.PageBytes() > room) {
    return InvalidArgument("this workload's KV would take ",
                           FormatBytes(num_pages * geometry.PageBytes()), "; lower --batch");
  }
  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<KvStore> store,
                           CreatePool(worker, *backend, model->info(), num_pages));
  // As in a worker that has served a few requests, the pool's memory is resident before the timing.
  if (!device) MakeResident(*store, static_cast<int>(num_kv_pages), 2 * workload.batch_size);
  Engine engine(*model, *store, worker.engine);
  KVRELAY_RETURN_IF_ERROR(engine.WarmUp());

  KVRELAY_ASSIGN_OR_RETURN(Json result,
                           Measure(options, engine, config, InputTypeOf(worker, stored), device));
  result["backend"] = backend->name();
  result["kv_dtype"] = NameOf(worker.kv_dtype);
  if (options.json) {
    std::cout << result << '\n';
  } else {
    PrintTable(options, result);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace kvrelay

int main(int argc, char** argv) {
  kvrelay::BenchOptions options;
  return kvrelay::RunProgram(argc, argv, "kvrelay-bench",
                             "Measures kvrelay's engine, and this machine's ceilings.",
                             BenchFlags(options), [&] { return kvrelay::Bench(options); });
}
