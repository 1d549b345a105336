#include "client/command/prompt.h"

#include <cmath>
#include <limits>

#include "common/base/file.h"
#include "common/base/json.h"
#include "common/base/parse_number.h"
#include "common/base/status.h"

namespace kvrelay::command {
namespace {

bool WantsChat(const Options& options) {
  return options.chat || options.system || options.user || options.assistant ||
         options.template_variables || options.no_generation_prompt ||
         options.chat_settings.ByteSizeLong() > 0 || !options.tool_results.empty();
}

absl::StatusOr<v1::Embeddings> ParseEmbeddings(const std::string& text) {
  KVRELAY_ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  const Json* object = FindMember(json, "embeddings");
  const Json* values = object ? FindMember(*object, "values") : nullptr;
  const Json* hidden_size = object ? FindMember(*object, "hidden_size") : nullptr;
  if (!values || !values->is_array() || !hidden_size) {
    return InvalidArgument(
        "it needs embeddings.values and embeddings.hidden_size, as `kvrelay embed` prints them");
  }
  const absl::StatusOr<int> size =
      ParseNumber<int>(hidden_size->is_number() ? hidden_size->dump() : "");
  if (!size.ok()) return InvalidArgument("embeddings.hidden_size is not a whole number");
  v1::Embeddings embeddings;
  embeddings.set_hidden_size(*size);
  for (const Json& value : *values) {
    if (!value.is_number() || std::abs(value.get<double>()) > std::numeric_limits<float>::max()) {
      return InvalidArgument("embeddings.values[", embeddings.values_size(), "] is not a float");
    }
    embeddings.add_values(value.get<float>());
  }
  return embeddings;
}

// Puts the embeddings before the request's text or token ids.
absl::Status PrependEmbeddings(const std::vector<std::string>& files,
                               v1::GenerateRequest& request) {
  v1::PromptParts parts;
  for (const std::string& file : files) {
    KVRELAY_ASSIGN_OR_RETURN(const std::string text, ReadUserText(file));
    absl::StatusOr<v1::Embeddings> embeddings = ParseEmbeddings(text);
    KVRELAY_RETURN_IF_ERROR(Annotate(embeddings.status(), file == "-" ? "standard input" : file));
    *parts.add_parts()->mutable_embeddings() = *std::move(embeddings);
  }
  if (request.has_text()) parts.add_parts()->set_text(request.text());
  if (request.has_token_ids()) *parts.add_parts()->mutable_token_ids() = request.token_ids();
  *request.mutable_parts() = std::move(parts);
  return absl::OkStatus();
}

}  // namespace

bool HasPrompt(const Options& options) {
  return options.prompt || options.prompt_file || options.token_ids || options.user ||
         options.assistant || !options.embeddings_files.empty() || !options.tool_results.empty();
}

v1::Chat NewChat(const Options& options) {
  v1::Chat chat = options.chat_settings;
  if (options.system) AddMessage(chat, "system", *options.system);
  if (options.template_variables) chat.set_template_variables_json(*options.template_variables);
  if (options.no_generation_prompt) chat.set_add_generation_prompt(false);
  chat.set_parse_control_tokens(options.parse_control_tokens);
  return chat;
}

void AddMessage(v1::Chat& chat, const char* role, const std::string& content) {
  v1::ChatMessage& message = *chat.add_messages();
  message.set_role(role);
  message.set_content(content);
}

absl::StatusOr<v1::GenerateRequest> RequestWithPrompt(const Options& options) {
  v1::GenerateRequest request = options.request;
  std::optional<std::string> text = options.user ? options.user : options.prompt;
  if (options.prompt_file) {
    KVRELAY_ASSIGN_OR_RETURN(text, ReadUserText(*options.prompt_file));
  }
  if (WantsChat(options)) {
    if (options.token_ids || !options.embeddings_files.empty()) {
      return InvalidArgument("a chat template takes text, not --token-ids or --embeddings");
    }
    v1::Chat& chat = *request.mutable_chat() = NewChat(options);
    for (const v1::ChatMessage& result : options.tool_results) *chat.add_messages() = result;
    if (text) AddMessage(chat, "user", *text);
    if (options.assistant) AddMessage(chat, "assistant", *options.assistant);
  } else if (text) {
    request.set_text(*std::move(text));
  } else if (options.token_ids) {
    request.mutable_token_ids()->mutable_ids()->Add(options.token_ids->begin(),
                                                    options.token_ids->end());
  }
  if (!options.embeddings_files.empty()) {
    KVRELAY_RETURN_IF_ERROR(PrependEmbeddings(options.embeddings_files, request));
  }
  return request;
}

absl::Status DropRepeatedSystemMessage(const Client& client, const std::string& session_id,
                                       v1::Chat& chat) {
  if (chat.messages().empty() || chat.messages(0).role() != "system") return absl::OkStatus();
  v1::GetSessionRequest request;
  request.set_session_id(session_id);
  request.set_with_contents(true);
  KVRELAY_ASSIGN_OR_RETURN(const v1::GetSessionResponse held, client.GetSession(request));
  if (held.messages().empty()) return absl::OkStatus();
  const v1::ChatMessage& first = held.messages(0);
  if (first.role() != "system" || first.content() != chat.messages(0).content()) {
    return Error(absl::StatusCode::kFailedPrecondition, "the session's conversation began with ",
                 first.role() == "system" ? "another" : "no",
                 " system message; leave --system out, or clear the session first");
  }
  chat.mutable_messages()->DeleteSubrange(0, 1);
  return absl::OkStatus();
}

}  // namespace kvrelay::command
