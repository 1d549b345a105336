#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bench/load/record.h"
#include "client/client.h"
#include "common/flags/flags.h"

namespace kvrelay::load {

enum class Command { kRun, kSweep, kCompare, kPlan };
enum class Workload { kChat, kDocuments, kMixed, kMultiTurn, kForks };
enum class Arrivals { kPoisson, kBursty, kConstant };

inline constexpr const char* kWorkloadNames[] = {"chat", "documents", "mixed", "multi-turn",
                                                 "forks"};
inline constexpr const char* kArrivalNames[] = {"poisson", "bursty", "constant"};

// The help texts in LoadFlags() describe the fields. Zero stands for a number that was not given.
struct Options {
  std::string target = "127.0.0.1:7100";
  std::string model;
  std::string api_key_file;
  ClientOptions client;  // Only its key and its TLS settings are used.
  bool is_chat = false;
  bool respects_eos = false;
  std::optional<double> temperature;
  Duration timeout = std::chrono::seconds(300);

  std::optional<Workload> workload;
  std::string trace;
  std::string prompts;
  int num_requests = 0;
  int num_prompt_tokens = 0;
  int num_output_tokens = 0;
  double spread = 0.5;
  double length_scale = 1;
  int max_prompt_tokens = 0;
  int seed = -1;  // Negative if none was given.
  int num_warm_ups = 1;

  std::optional<Arrivals> arrivals;
  double rate = 0;
  double time_scale = 0;
  int concurrency = 0;

  std::vector<double> rates;
  double precision = 0.1;
  int max_runs = 16;

  std::string prefill;
  std::string worker_key_file;
  std::vector<std::pair<int, int>> fleets;  // The numbers of prefill and of decode workers.

  std::vector<Limits> limits;
  std::string label;
  std::string verify;
  std::string json;
  std::string csv;
  std::string html;
  std::string svg;
};

inline bool IsUrl(const std::string& target) { return target.find("://") != std::string::npos; }

// The flags keep references into `options`.
std::vector<Flag> LoadFlags(Command command, Options& options);

// Returns `options.client`, with the key from --api-key-file.
absl::StatusOr<ClientOptions> ClientOptionsOf(const Options& options);

// Refuses flags that contradict each other, or that would have no effect.
absl::Status CheckOptions(Command command, const Options& options);

// Returns --limits, or the default.
std::vector<Limits> LimitsOf(const Options& options);

}  // namespace kvrelay::load
