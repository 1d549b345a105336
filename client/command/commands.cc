#include "client/command/commands.h"

#include <absl/strings/str_join.h>
#include <unistd.h>

#include <iostream>

#include "client/command/input.h"
#include "client/command/json_output.h"
#include "client/command/text_output.h"
#include "common/base/status.h"

namespace kvrelay::command {
namespace {

absl::StatusOr<Client> Connect(const Options& options) {
  return Client::Connect(options.target, options.client);
}

void AddMessage(v1::Chat& chat, const char* role, const std::string& content) {
  v1::ChatMessage& message = *chat.add_messages();
  message.set_role(role);
  message.set_content(content);
}

bool WantsChat(const Options& options) {
  return options.chat || options.system || options.template_variables ||
         options.no_generation_prompt;
}

v1::Chat NewChat(const Options& options) {
  v1::Chat chat;
  if (options.system) AddMessage(chat, "system", *options.system);
  if (options.template_variables) chat.set_template_variables_json(*options.template_variables);
  if (options.no_generation_prompt) chat.set_add_generation_prompt(false);
  return chat;
}

// For GenerateRequest and TokenizeRequest.
template <typename Request>
absl::Status SetTextOrChat(const Options& options, Request& request) {
  std::string text = options.prompt.value_or("");
  if (options.prompt_file) {
    KVRELAY_ASSIGN_OR_RETURN(text, ReadPromptFile(*options.prompt_file));
  }
  if (WantsChat(options)) {
    *request.mutable_chat() = NewChat(options);
    AddMessage(*request.mutable_chat(), "user", text);
  } else {
    request.set_text(std::move(text));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::GenerateResponse> StreamText(const Client& client,
                                                const v1::GenerateRequest& request) {
  v1::GenerateResponse response;
  ChoicePrinter printer(/*labelled=*/request.n() > 1);
  absl::Status printed;
  const absl::Status streamed = client.GenerateStream(request, [&](const auto& piece) {
    MergePiece(piece, response);
    printed = Print(printer.Advance(response));
    return printed.ok();
  });
  KVRELAY_RETURN_IF_ERROR(printed);
  KVRELAY_RETURN_IF_ERROR(Print(printer.EndLine()));
  KVRELAY_RETURN_IF_ERROR(streamed);
  return response;
}

// Sends the request and prints the answer in the form that the flags ask for.
absl::StatusOr<v1::GenerateResponse> Answer(const Client& client,
                                            const v1::GenerateRequest& request,
                                            const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(v1::GenerateResponse response,
                           options.json ? client.Generate(request) : StreamText(client, request));
  KVRELAY_RETURN_IF_ERROR(Print(options.json ? JsonLine(response) : FormatLogprobs(response)));
  if (options.stats) std::cerr << FormatStats(response);
  return response;
}

// Adds a question and its answer to the chat in `request`, or neither.
absl::Status TakeTurn(const Client& client, const std::string& question, const Options& options,
                      v1::GenerateRequest& request) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, DecodeText(question));
  v1::GenerateRequest next = request;
  AddMessage(*next.mutable_chat(), "user", text);
  KVRELAY_ASSIGN_OR_RETURN(const v1::GenerateResponse response, Answer(client, next, options));
  if (response.choices().empty()) return absl::InternalError("the worker sent no answer");
  AddMessage(*next.mutable_chat(), "assistant", response.choices(0).text());
  request = std::move(next);
  return absl::OkStatus();
}

}  // namespace

absl::Status Generate(const Options& options) {
  if (!options.prompt && !options.prompt_file && !options.token_ids) {
    return InvalidArgument("give a prompt with --prompt, --prompt-file or --token-ids");
  }
  v1::GenerateRequest request = options.request;
  if (options.token_ids) {
    if (WantsChat(options)) return InvalidArgument("a chat template takes text, not --token-ids");
    request.mutable_token_ids()->mutable_ids()->Add(options.token_ids->begin(),
                                                    options.token_ids->end());
  } else {
    KVRELAY_RETURN_IF_ERROR(SetTextOrChat(options, request));
  }
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  return Answer(client, request, options).status();
}

absl::Status Chat(const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  const bool interactive = isatty(STDIN_FILENO) == 1;
  if (interactive) std::cerr << "/clear forgets the conversation; /exit or Ctrl-D leaves.\n";

  v1::GenerateRequest request = options.request;
  *request.mutable_chat() = NewChat(options);
  while (true) {
    if (interactive) std::cerr << "> ";
    std::string line;
    if (!std::getline(std::cin, line)) break;
    if (line.ends_with('\r')) line.pop_back();
    if (line == "/exit") return absl::OkStatus();
    if (line == "/clear") {
      *request.mutable_chat() = NewChat(options);
    } else if (!line.empty()) {
      const absl::Status status = TakeTurn(client, line, options, request);
      if (!status.ok() && !interactive) return status;
      if (!status.ok()) PrintError(status);
    }
  }
  if (interactive) std::cerr << "\n";
  return absl::OkStatus();
}

absl::Status Tokenize(const Options& options) {
  if (!options.prompt && !options.prompt_file) {
    return InvalidArgument("give the text as an argument, with --prompt or with --prompt-file");
  }
  v1::TokenizeRequest request;
  KVRELAY_RETURN_IF_ERROR(SetTextOrChat(options, request));
  if (options.no_special_tokens) request.set_add_special_tokens(false);
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  KVRELAY_ASSIGN_OR_RETURN(const v1::TokenizeResponse response, client.Tokenize(request));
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

absl::Status Info(const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(const Client client, Connect(options));
  KVRELAY_ASSIGN_OR_RETURN(const v1::GetModelInfoResponse model, client.GetModelInfo());
  KVRELAY_ASSIGN_OR_RETURN(const v1::GetCacheStatsResponse cache, client.GetCacheStats());
  return Print(options.json ? JsonLine({{"model", &model}, {"cache", &cache}})
                            : FormatInfo(client.target(), model, cache));
}

}  // namespace kvrelay::command
