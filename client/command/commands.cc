// The subcommands that neither generate nor have a session.
#include "client/command/commands.h"

#include <absl/strings/str_join.h>

#include <utility>

#include "client/command/json_output.h"
#include "client/command/prompt.h"
#include "client/command/text_output.h"
#include "client/command/worker_table.h"
#include "common/base/status.h"

namespace kvrelay::command {
namespace {

// Tokenizes the prompt. A prompt of token ids needs no call to the worker.
absl::StatusOr<v1::TokenizeResponse> TokensOfPrompt(const Options& options) {
  if (!HasPrompt(options)) return InvalidArgument("give a text with --prompt or --prompt-file");
  KVRELAY_ASSIGN_OR_RETURN(const v1::GenerateRequest prompt, RequestWithPrompt(options));
  if (prompt.has_token_ids()) {
    v1::TokenizeResponse given;
    *given.mutable_token_ids() = prompt.token_ids().ids();
    return given;
  }
  v1::TokenizeRequest request;
  if (prompt.has_chat()) *request.mutable_chat() = prompt.chat();
  if (prompt.has_text()) request.set_text(prompt.text());
  if (options.no_special_tokens) request.set_add_special_tokens(false);
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  return client.Tokenize(request);
}

absl::StatusOr<std::string> PrefillTargets(const Options& options) {
  if (options.prefill_target) return *options.prefill_target;
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  KVRELAY_ASSIGN_OR_RETURN(const v1::GetModelInfoResponse model, client.GetModelInfo());
  if (!model.prefill_workers().empty()) return absl::StrJoin(model.prefill_workers(), ",");
  return InvalidArgument(client.target(), " has no prefill worker; name one with --prefill");
}

}  // namespace

absl::Status Tokenize(const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(const v1::TokenizeResponse response, TokensOfPrompt(options));
  return Print(options.json ? JsonLine(response) : absl::StrJoin(response.token_ids(), " ") + "\n");
}

absl::Status Detokenize(const Options& options) {
  if (!options.token_ids) return InvalidArgument("give token ids, such as 1 2 3 or 1,2,3");
  v1::DetokenizeRequest request;
  request.mutable_token_ids()->Add(options.token_ids->begin(), options.token_ids->end());
  request.set_skip_special_tokens(options.skip_special_tokens);
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  KVRELAY_ASSIGN_OR_RETURN(const v1::DetokenizeResponse response, client.Detokenize(request));
  return Print(options.json ? JsonLine(response) : response.text() + "\n");
}

absl::Status Embed(const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(const v1::TokenizeResponse tokens, TokensOfPrompt(options));
  v1::EmbedRequest request;
  *request.mutable_token_ids()->mutable_ids() = tokens.token_ids();
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  KVRELAY_ASSIGN_OR_RETURN(const v1::EmbedResponse response, client.Embed(request));
  return Print(JsonLine(response));
}

absl::Status Prefill(const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(const v1::TokenizeResponse response, TokensOfPrompt(options));
  const std::vector<Token> tokens(response.token_ids().begin(), response.token_ids().end());
  KVRELAY_ASSIGN_OR_RETURN(const std::string targets, PrefillTargets(options));
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Client::Connect(targets, options.client));
  KVRELAY_RETURN_IF_ERROR(client.SavePrefill(tokens, options.format, options.file));
  return Print(options.json ? JsonLine("path", options.file) : FormatSavedFile(options.file));
}

absl::Status Info(const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  KVRELAY_ASSIGN_OR_RETURN(const v1::GetModelInfoResponse model, client.GetModelInfo());
  KVRELAY_ASSIGN_OR_RETURN(const v1::GetCacheStatsResponse cache, client.GetCacheStats());
  absl::StatusOr<v1::ListWorkersResponse> listed = WorkersOf(client);
  // In the middle of an upgrade, the worker's release may lack the call.
  if (absl::IsUnimplemented(listed.status())) listed.emplace();
  KVRELAY_ASSIGN_OR_RETURN(const v1::ListWorkersResponse fleet, std::move(listed));
  return Print(options.json ? JsonLine({{"model", &model}, {"cache", &cache}, {"fleet", &fleet}})
                            : FormatInfo(client.target(), model, cache) + FormatWorkers(fleet));
}

}  // namespace kvrelay::command
