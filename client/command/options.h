#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/client.h"
#include "common/base/token.h"

namespace kvrelay::command {

// What to inject into the output, and where.
struct InlineFunction {
  std::string marker;  // Empty if there is no inline function.
  // The text to inject, or else a shell command that prints it.
  std::optional<std::string> text;
  std::optional<std::string> command;
  std::string opening;
};

// The values of the flags. Each subcommand reads only the members that it has flags for.
struct Options {
  std::optional<std::string> target;
  ClientOptions client;
  bool json = false;
  bool stats = false;

  std::optional<std::string> prompt;
  std::optional<std::string> prompt_file;
  std::optional<std::vector<Token>> token_ids;
  std::vector<std::string> embeddings_files;

  bool chat = false;
  std::optional<std::string> system;
  std::optional<std::string> user;
  std::optional<std::string> assistant;
  std::optional<std::string> template_variables;
  bool no_generation_prompt = false;
  bool parse_control_tokens = false;
  // A chat without messages, which has the settings for tools and reasoning.
  v1::Chat chat_settings;
  std::vector<v1::ChatMessage> tool_results;

  // The request, apart from its prompt and its session.
  v1::GenerateRequest request;
  InlineFunction function;

  bool no_special_tokens = false;
  bool skip_special_tokens = false;

  // A session's name or id.
  std::optional<std::string> session;
  // Several names or ids. For an export or an import, the last word is the file.
  std::vector<std::string> words;
  // These two requests lack only their session id.
  v1::ForkSessionRequest fork;
  v1::EditSessionRequest edit;
  std::optional<double> ttl_seconds;
  bool with_contents = false;

  std::string file;
  PrefillFormat format;
  bool trust_geometry = false;
  bool replace = false;
  std::optional<std::string> prefill_target;
};

inline absl::StatusOr<Client> Connect(const Options& options) {
  return Client::Connect(options.target.value_or("127.0.0.1:7100"), options.client);
}

}  // namespace kvrelay::command
