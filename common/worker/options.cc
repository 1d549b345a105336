#include "common/worker/options.h"

#include <absl/strings/numbers.h>

#include "common/base/units.h"
#include "common/model/check_cuts.h"

namespace kvrelay {
namespace {

// A size whose default is larger on a GPU.
Flag StepSizeFlag(std::string name, int& target, int max, bool& is_auto, int on_gpu,
                  const std::string& help) {
  Flag flag = IntFlag(std::move(name), target, 1, max, help);
  flag.help = Cat(help, " (default ", target, ", or ", on_gpu, " on a GPU with memory to spare)");
  flag.set = [&is_auto, set = flag.set](const std::string& value) {
    is_auto = false;
    return set(value);
  };
  return flag;
}

absl::StatusOr<Device> ParseDevice(const std::string& text) {
  if (text == "auto") return Device{Device::kAuto};
  if (text == "cpu") return Device{Device::kCpu};
  Device device{Device::kCuda};
  if (text == "cuda" || (text.starts_with("cuda:") &&
                         absl::SimpleAtoi(text.substr(5), &device.index) && device.index >= 0)) {
    return device;
  }
  return InvalidArgument("\"", text, "\" is not one of auto, cpu, cuda, cuda:N");
}

absl::StatusOr<MemoryLimit> ParseMemoryLimit(const std::string& text) {
  if (!text.ends_with('%')) {
    KVRELAY_ASSIGN_OR_RETURN(const int64_t size_bytes, ParseBytes(text));
    return MemoryLimit{size_bytes};
  }
  double percent = 0;
  if (absl::SimpleAtod(text.substr(0, text.size() - 1), &percent) && percent > 0 &&
      percent <= 100) {
    return MemoryLimit{.share = percent / 100};
  }
  return InvalidArgument("\"", text, "\" is not a share above 0% and up to 100%");
}

void AddPoolFlags(WorkerOptions& o, std::vector<Flag>& flags) {
  static constexpr DType kDTypes[] = {DType::kF16, DType::kF16,  DType::kBF16,
                                      DType::kF32, DType::kInt8, DType::kFp8};
  flags.insert(
      flags.end(),
      {
          ChoiceFlag(
              "kv-dtype", {"auto", "f16", "bf16", "f32", "int8", "fp8"},
              "The KV cache's element type; auto is bf16 for most BF16 models and for quantised "
              "weights on a GPU, and otherwise f16",
              [&o](int index) {
                o.kv_dtype = kDTypes[index];
                o.is_kv_dtype_auto = index == 0;
              }),
          ParsedFlag("kv-memory", "SIZE", o.kv_memory_bytes, ParseBytes,
                     "The KV pool, such as 512MiB (default on a CPU: a quarter of what the weights "
                     "leave)"),
          ChoiceFlag("kv-layout", {"paged", "contiguous", "contiguous-by-layer"},
                     "Whether a sequence has a page table, or a range of addresses",
                     [&o](int index) { o.kv_layout = static_cast<KvLayout>(index); }),
          SecondsFlag("kv-idle-time", o.engine.kv_idle_time,
                      "How long unused pages of the prefix cache keep their memory"),
          IntFlag("page-size", o.page_size, 1, 4096, "Tokens in a KV page"),
      });
}

absl::StatusOr<std::string> ParseEventEndpoint(const std::string& text) {
  if (text.empty() || text.starts_with("tcp://") || text.starts_with("ipc://")) return text;
  return InvalidArgument("\"", text, "\" is not tcp://HOST:PORT, tcp://*:PORT or ipc://PATH");
}

void AddCacheFlags(WorkerOptions& o, std::vector<Flag>& flags) {
  flags.insert(
      flags.end(),
      {
          ParsedFlag("cache-memory", "SIZE", o.cache_memory_bytes, ParseBytes,
                     "Host memory for cached prefixes that have left the pool (default with a GPU: "
                     "an eighth of the memory limit; otherwise 0)"),
          TextFlag("cache-dir", "FOLDER", o.engine.tiers.folder,
                   "Keeps cached prefixes on disk too; several workers may share a folder"),
          ParsedFlag("cache-size", "SIZE", o.engine.tiers.folder_bytes, ParseBytes,
                     "The most that --cache-dir holds (default 10GiB)"),
          ParsedFlag("kv-events", "ENDPOINT", o.kv_events, ParseEventEndpoint,
                     "Publishes changes to the prefix cache, with their tokens, over ZeroMQ: "
                     "tcp://HOST:PORT connects, tcp://*:PORT and ipc://PATH listen"),
          TextFlag("kv-events-topic", "TOPIC", o.kv_events_topic,
                   "Their topic (default kv@HOSTNAME@MODEL)"),
      });
}

void AddSecurityFlags(WorkerOptions& o, std::vector<Flag>& flags) {
  flags.insert(
      flags.end(),
      {
          TextFlag("tls-cert", "FILE", o.tls.cert,
                   "This worker's certificate; turns on TLS for gRPC and --http"),
          TextFlag("tls-key", "FILE", o.tls.key, "Its private key"),
          TextFlag("tls-client-ca", "FILE", o.tls.ca,
                   "Demands of every caller a certificate that this has signed"),
          TextFlag(
              "tls-ca", "FILE", o.tls_ca,
              "Signs the workers that this one calls (default --tls-client-ca, or the system's)"),
          TextFlag("tls-peer-name", "NAME", o.tls_peer_name,
                   "The name in their certificates (default their host)"),
          TextFlag("worker-key-file", "FILE", o.worker_key_file,
                   "Keys for calls between workers: any is accepted, the first is sent"),
          SwitchFlag("allow-anonymous", o.allows_anonymous,
                     "Listen beyond loopback with neither keys nor client certificates"),
          Flag{.name = "allow-origin",
               .value_name = "ORIGIN",
               .help = "Web pages that may call the HTTP API, such as http://localhost:3000; "
                       "repeat it for more, or give * for all",
               .set = [&o](const std::string& list) { return o.allowed_origins.Add(list); },
               .is_repeatable = true},
      });
}

}  // namespace

absl::Status CheckOptions(const WorkerOptions& o) {
  if (o.tls.cert.empty() && !(o.tls.key + o.tls.ca + o.tls_ca + o.tls_peer_name).empty()) {
    return InvalidArgument("the other --tls flags need --tls-cert");
  }
  if (o.gpu_layers > 0 && o.device.kind == Device::kCpu) {
    return InvalidArgument("--gpu-layers needs a GPU, but --device is cpu");
  }
  if (o.num_ranks > 1 && (o.device.kind == Device::kCpu || o.gpu_layers >= 0)) {
    return InvalidArgument("--tensor-parallel cuts every layer among GPUs; leave out ",
                           o.gpu_layers >= 0 ? "--gpu-layers" : "--device cpu");
  }
  if (!o.draft_model.empty() && o.engine.max_drafts == 0) {
    return InvalidArgument("--draft-model is of no use with --draft-tokens 0");
  }
  if (o.engine.tiers.folder.empty() && o.engine.tiers.folder_bytes != TierOptions().folder_bytes) {
    return InvalidArgument("--cache-size needs --cache-dir");
  }
  if (o.kv_events.starts_with("tcp://*") && !o.allows_anonymous) {
    return InvalidArgument("--kv-events ", o.kv_events,
                           " gives users' tokens to anyone who connects; name a subscriber's "
                           "address instead, or add --allow-anonymous");
  }
  if (o.drain_delay >= o.drain_timeout)
    return InvalidArgument("--drain-delay must be less than --drain-timeout");
  return absl::OkStatus();
}

Address WorkerOptions::HttpAddress() const {
  const int port = listen.port + 1000;
  return http.value_or(Address{"127.0.0.1", listen.port == 0 || port > 65535 ? 0 : port});
}

std::vector<Flag> WorkerFlags(WorkerOptions& o) {
  static constexpr LogLevel kLevels[] = {LogLevel::kInfo, LogLevel::kDebug, LogLevel::kWarning,
                                         LogLevel::kError};
  const auto folder_or_off = [](const std::string& text) {
    return absl::StatusOr<std::string>(text == "off" ? "" : text);
  };
  Flag model =
      TextFlag("model", "MODEL", o.model,
               "A hub id, org/name:Q4_K_M for a GGUF file there, a folder, or a weights file");
  model.is_required = true;
  std::vector<Flag> flags = {
      model,
      ParsedFlag("listen", "HOST:PORT", o.listen, ParseAddress,
                 Cat("gRPC; port 0 picks a free one (default ", o.listen.ToString(), ")")),
      ParsedFlag("http", "HOST:PORT", o.http, ParseAddress,
                 "Probes, /metrics, and a decode worker's APIs and page (default 127.0.0.1, at the "
                 "gRPC port + 1000)"),
      ParsedFlag("admin", "HOST:PORT", o.admin, ParseAddress,
                 "A second listener for probes and /metrics, without TLS"),
      ParsedFlag("device", "auto|cpu|cuda[:N]", o.device, ParseDevice,
                 "Where the model runs (default auto: GPU 0 if it works)"),
      IntFlag("tensor-parallel", o.num_ranks, 1, kMaxRanks,
              "Cuts the model among this many GPUs, from that of --device on"),
      ChoiceFlag(
          "overlap", {"auto", "on", "off"},
          "Whether a decode step starts before the last has ended; auto does on a GPU, "
          "without --draft-model",
          [&o](int index) { o.overlaps = index == 0 ? std::nullopt : std::optional(index == 1); }),
      ParsedFlag("gpu-memory", "SIZE|N%", o.gpu_memory, ParseMemoryLimit,
                 "The most of a GPU's memory to use; layers that do not fit it run on the CPU"),
      IntFlag("gpu-layers", o.gpu_layers, 0, 1 << 16,
              "Layers on the GPU; those before them run on the CPU (default all that fit "
              "--gpu-memory)"),
      TextFlag("offload-dir", "FOLDER", o.offload_dir,
               "Maps the CPU's weights from files here, so that they need not fit in memory"),
      ChoiceFlag("share-weights", {"on", "off"},
                 "Whether your workers on this machine keep one copy of the CPU's weights",
                 [&o](int index) { o.shares_weights = index == 0; }),
      ChoiceFlag("place-threads", {"on", "off"},
                 "Whether compute threads are kept on separate cores and few NUMA nodes",
                 [&o](int index) { o.places_threads = index == 0; }),
      ChoiceFlag("transport", {"auto", "grpc", "nccl"},
                 "How KV moves; auto is NCCL between GPUs that pass a probe",
                 [&o](int index) { o.transport = static_cast<Transport>(index); }),
      IntFlag("max-links", o.max_communicators, 1, 1024,
              "Peers with an NCCL communicator at one time"),
      ChoiceFlag("weights", {"auto", "int8", "int4"}, "How weights are held; auto is as stored",
                 [&o](int index) { o.load.weights = static_cast<WeightFormat>(index); }),
      ParsedFlag("weight-cache", "FOLDER|off", o.load.cache_folder, folder_or_off,
                 "Where quantised weights are kept (default ~/.cache/kvrelay/weights)"),
      IntFlag("threads", o.num_threads, 1, 1024, "Compute threads, from the container's CPU limit"),
      TextFlag("cpu-target", "NAME", o.cpu_target,
               "An instruction set, such as avx2 (default the best that works)"),
      ChoiceFlag("activations", {"auto", "bf16", "f32"},
                 "What a CPU multiplies by bf16 weights and KV; auto is bf16, or f32 with "
                 "--kv-dtype f32",
                 [&o](int index) {
                   o.activations.reset();
                   if (index > 0) o.activations = index == 1 ? DType::kBF16 : DType::kF32;
                 }),
      IntFlag("max-context", o.engine.max_context, 2, 1 << 30,
              "Tokens in a prompt and its output (default the model's)"),
      StepSizeFlag("prefill-chunk", o.engine.budget.prefill_chunk, 1 << 16, o.is_prefill_chunk_auto,
                   WorkerOptions::kGpuPrefillChunk, "Prompt tokens in a step"),
      StepSizeFlag("max-batch", o.engine.budget.max_batch, 4096, o.is_max_batch_auto,
                   WorkerOptions::kGpuMaxBatch, "Sequences in a step"),
      IntFlag("max-requests", o.engine.max_requests, 1, 1 << 16, "Requests queued or running"),
      SecondsFlag("max-queue-time", o.engine.max_queue_time,
                  "The wait in the queue after which a request is refused (default none)"),
      SecondsFlag("liveness-timeout", o.liveness_timeout,
                  "The length of a step after which /live fails"),
      SecondsFlag("http-idle-timeout", o.http_idle_timeout,
                  "How long an unused HTTP connection stays open"),
      SecondsFlag("drain-delay", o.drain_delay, "How long it takes new calls after SIGTERM",
                  /*min=*/0),
      SecondsFlag("drain-timeout", o.drain_timeout, "From SIGTERM to the exit, at most"),
      SecondsFlag("stall-timeout", o.stall_timeout, "Silence after which a hand-off is given up"),
      ChoiceFlag("log-level", {"info", "debug", "warning", "error"}, "The least that is logged",
                 [&o](int index) { o.log_level = kLevels[index]; }),
      ChoiceFlag("log-format", {"text", "json"}, "The form of a log line",
                 [&o](int index) { o.log_format = static_cast<LogFormat>(index); }),
      SwitchFlag("gateway-metrics", o.has_gateway_metrics,
                 "Also export the gauges that the Gateway API Inference Extension reads"),
      SwitchFlag("check", o.only_checks,
                 "Check the flags, the key and certificate files and the ports, and exit"),
  };
  AddPoolFlags(o, flags);
  AddCacheFlags(o, flags);
  AddSecurityFlags(o, flags);
  return flags;
}

}  // namespace kvrelay
