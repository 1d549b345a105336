#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/log.h"
#include "common/base/resource_limits.h"
#include "common/engine/engine.h"
#include "common/flags/command_line.h"
#include "common/model/load_options.h"
#include "common/model/weight_cache.h"
#include "common/net/address.h"
#include "common/net/tls.h"
#include "common/server/http_server.h"
#include "common/server/origins.h"

namespace kvrelay {

struct Device {
  enum Kind { kAuto, kCpu, kCuda };

  Kind kind = kAuto;
  int index = 0;
};

enum class KvLayout { kPaged, kContiguous, kContiguousByLayer };

enum class Transport { kAuto, kGrpc, kNccl };

// A number of bytes, or a share of the device's memory.
struct MemoryLimit {
  std::optional<int64_t> size_bytes;
  std::optional<double> share;

  bool is_set() const { return size_bytes || share; }
};

// The configuration of either kind of worker. The help texts in WorkerFlags() describe the fields.
struct WorkerOptions {
  std::string model;
  LoadOptions load{.cache_folder = DefaultWeightCacheFolder()};
  Address listen{"127.0.0.1", 0};
  std::optional<Address> http;
  std::optional<Address> admin;
  LogLevel log_level = LogLevel::kInfo;
  LogFormat log_format = LogFormat::kText;
  bool has_gateway_metrics = false;
  bool only_checks = false;
  std::string served_model_name;  // Decode workers only. Defaults to `model`.

  ResourceLimits resources = DetectResourceLimits();
  int num_threads = resources.num_cpus;
  std::string cpu_target;
  std::optional<DType> activations;  // Absent means auto.
  Device device;
  int num_ranks = 1;             // --tensor-parallel
  std::optional<bool> overlaps;  // Absent means auto.
  MemoryLimit gpu_memory;
  int gpu_layers = -1;  // -1 means as many as fit.
  std::string offload_dir;
  bool shares_weights = true;
  bool places_threads = true;
  Transport transport = Transport::kAuto;
  int max_communicators = 8;  // --max-links

  DType kv_dtype = DType::kF16;
  bool is_kv_dtype_auto = true;  // If so, PlaceModel() may choose bf16 instead.
  // If so, PlaceModel() may choose the two sizes below instead.
  bool is_prefill_chunk_auto = true;
  bool is_max_batch_auto = true;
  static constexpr int kGpuPrefillChunk = 2048;
  static constexpr int kGpuMaxBatch = 256;
  KvLayout kv_layout = KvLayout::kPaged;
  std::optional<int64_t> kv_memory_bytes;
  int page_size = 16;
  EngineOptions engine;
  std::optional<int64_t> cache_memory_bytes;  // Absent means that it depends on the device.
  std::string kv_events;
  std::string kv_events_topic;
  std::string draft_model;  // Decode workers only.
  Duration stall_timeout = std::chrono::seconds(10);
  Duration liveness_timeout = std::chrono::seconds(60);
  Duration http_idle_timeout = HttpOptions().idle_timeout;
  Duration drain_delay{};
  Duration drain_timeout = std::chrono::seconds(25);
  Duration resolve_period = std::chrono::seconds(5);  // Decode workers only.

  TlsFiles tls;  // The worker's identity as a server.
  std::string tls_ca;
  std::string tls_peer_name;
  std::string worker_key_file;
  std::string api_keys_file;  // Decode workers only.
  bool allows_anonymous = false;
  AllowedOrigins allowed_origins;

  // Returns --http. The default is on loopback, 1000 above the gRPC port, so that two workers on
  // one machine need differ only in --listen.
  Address HttpAddress() const;

  // What --activations means on a CPU.
  DType CpuActivations() const {
    return activations.value_or(kv_dtype == DType::kF32 ? DType::kF32 : DType::kBF16);
  }
};

// The flags keep references into `options`, whose present values are their defaults.
std::vector<Flag> WorkerFlags(WorkerOptions& options);

// Refuses flags that contradict each other.
absl::Status CheckOptions(const WorkerOptions& options);

}  // namespace kvrelay
