// What runs have measured. docs/load-testing.md defines the terms.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace kvrelay::load {

// The server's own account of the time to first token.
struct ServerSplit {
  double queue_ms = 0;
  double prefill_ms = 0;
  double transfer_ms = 0;
};

struct Record {
  std::string name;
  std::string prompt_digest;
  double start_s = 0;  // When it was due, from the run's start. The times below count from this.
  double lag_ms = 0;   // How late it was sent.
  std::optional<double> first_token_ms;
  std::optional<double> per_token_ms;
  double total_ms = 0;
  std::vector<float> gaps_ms;

  int num_prompt_tokens = 0;
  int num_output_tokens = 0;
  int num_cached_tokens = 0;
  int num_remote_tokens = 0;
  // How many output tokens were accepted drafts, if the server says.
  std::optional<int> num_accepted_drafts;
  int64_t kv_bytes = 0;
  bool fell_back = false;
  std::optional<ServerSplit> split;

  std::vector<std::string> answers;  // One for each choice.
  std::string error_kind;            // Empty if the request succeeded.
  std::string error;
};

struct Run {
  double rate = 0;
  int concurrency = 0;
  double cpu_s = 0;  // The CPU time that the harness itself used.
  std::vector<Record> records;
  uint64_t word_seed = 0;  // The plan's seed, with which --verify can send the same prompts again.
};

struct Limits {
  std::string name;
  double first_token_ms = 0;
  double per_token_ms = 0;

  bool operator==(const Limits&) const = default;
};

// Both are empty in a report that does not have them.
struct ServerDescription {
  std::string model;
  std::string machine;
};

// The runs of one server under one workload: a single run, or those of a sweep by ascending rate.
struct Series {
  std::string label;
  std::string target;
  std::string workload;
  bool is_sweep = false;
  std::vector<Limits> limits;
  std::vector<Run> runs;
  ServerDescription server;
};

}  // namespace kvrelay::load
