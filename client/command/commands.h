// The subcommands of `kvrelay` that call a worker. Results go to standard output.
#pragma once

#include <absl/status/status.h>

#include <optional>
#include <string>
#include <vector>

#include "client/client.h"
#include "common/base/token.h"

namespace kvrelay::command {

// What the flags say. Each subcommand reads the members that it has flags for.
struct Options {
  std::string target = "127.0.0.1:7100";
  ClientOptions client;
  bool json = false;
  bool stats = false;

  std::optional<std::string> prompt;
  std::optional<std::string> prompt_file;
  std::optional<std::vector<Token>> token_ids;

  bool chat = false;
  std::optional<std::string> system;
  std::optional<std::string> template_variables;
  bool no_generation_prompt = false;

  // All of a request but its prompt.
  v1::GenerateRequest request;

  bool no_special_tokens = false;
  bool skip_special_tokens = false;
};

absl::Status Generate(const Options& options);
absl::Status Chat(const Options& options);
absl::Status Tokenize(const Options& options);
absl::Status Detokenize(const Options& options);
absl::Status Info(const Options& options);

}  // namespace kvrelay::command
