#include "decode_service/http/api.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "common/base/random.h"
#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/engine/validate.h"
#include "common/net/error_text.h"
#include "common/net/url.h"
#include "common/server/http_errors.h"
#include "decode_service/http/call.h"
#include "decode_service/http/messages.h"

namespace kvrelay::openai {
namespace {

constexpr std::string_view kModels = "/v1/models";

// A POST whose body has been parsed. A route that succeeds has answered, or will.
struct Post {
  const Api& api;
  const std::shared_ptr<HttpExchange>& exchange;
  const Caller& caller;
  TimePoint arrival;
  Fields& fields;

  absl::Status Reply(std::string json) const {
    exchange->Reply({200, std::move(json), kJsonType});
    return absl::OkStatus();
  }
};

using Route = absl::Status (*)(const Post&);

// A folder is the same with a slash at its end, and a hub id with its default revision.
std::string_view PlainName(std::string_view model) {
  constexpr std::string_view kDefaultRevision = "@main";
  if (model.ends_with(kDefaultRevision)) model.remove_suffix(kDefaultRevision.size());
  while (model.ends_with('/')) model.remove_suffix(1);
  return model;
}

// A request for "org/name" takes any revision, and one for "org/name@REVISION" only that one.
absl::Status CheckModel(const Api& api, const std::string& model) {
  const std::string_view served = PlainName(api.model);
  if (model.empty() || PlainName(model) == served || model == served.substr(0, served.find('@'))) {
    return absl::OkStatus();
  }
  return Error(absl::StatusCode::kNotFound, "model \"", model,
               "\" is not served here; this worker has \"", api.model, "\" (--served-model-name)");
}

template <auto kRead>
absl::Status Complete(const Post& post) {
  const HttpRequest& request = post.exchange->request();
  const std::string id = request.Header("x-request-id");
  Completion completion =
      kRead(post.fields, *post.api.encoder,
            {.id = id.empty() ? RandomId() : id,
             .traceparent = post.caller.traceparent,
             .arrival = post.arrival,
             .tenant = post.caller.tenant,
             .urgency = {.priority = post.fields.Integer("priority").value_or(0),
                         .granted_priority = post.caller.granted_priority}},
            post.api.generator.defaults());
  KVRELAY_RETURN_IF_ERROR(post.fields.Finish());
  if (std::ssize(completion.prompts) > post.api.max_requests) {
    return InvalidArgument("prompt has more entries than the worker takes requests: ",
                           post.api.max_requests, " (--max-requests)");
  }
  for (const GenerationRequest& prompt : completion.prompts)
    KVRELAY_RETURN_IF_ERROR(post.api.generator.Validate(prompt));
  if (!completion.streams) {
    KVRELAY_RETURN_IF_ERROR(post.api.generator.ValidateWholeReply(completion.prompts));
  }
  StartCall(post.exchange, post.caller, std::move(completion), post.api.generator, post.api.encoder,
            post.api.model);
  return absl::OkStatus();
}

absl::Status Tokenize(const Post& post) {
  Fields& fields = post.fields;
  const PromptEncoder& encoder = *post.api.encoder;
  std::vector<Token> tokens;
  if (fields.Take("messages")) {
    RefuseUnsupported(fields);
    fields.Only("add_special_tokens", false, "a chat template writes its own");
    const Conversation conversation = ReadConversation(fields);
    KVRELAY_RETURN_IF_ERROR(fields.Finish());
    KVRELAY_ASSIGN_OR_RETURN(tokens,
                             encoder.EncodeChat(conversation.messages, conversation.options));
  } else {
    const std::optional<std::string> text = fields.Text("prompt");
    const bool add_special_tokens = fields.Bool("add_special_tokens").value_or(true);
    if (!text) fields.Fail("prompt", "or messages must be given");
    KVRELAY_RETURN_IF_ERROR(fields.Finish());
    KVRELAY_ASSIGN_OR_RETURN(tokens, encoder.EncodeText(*text, add_special_tokens));
  }
  // As JSON values, millions of tokens would take four times the memory of their text.
  return post.Reply(Cat(R"({"count":)", tokens.size(), R"(,"max_model_len":)",
                        post.api.limits.max_tokens(), R"(,"tokens":[)", absl::StrJoin(tokens, ","),
                        "]}"));
}

absl::Status Detokenize(const Post& post) {
  Fields& fields = post.fields;
  if (!fields.Take("tokens")) fields.Fail("tokens", "is missing");
  const std::vector<Token> tokens = fields.Tokens("tokens");
  const bool skip_special_tokens = fields.Bool("skip_special_tokens").value_or(false);
  KVRELAY_RETURN_IF_ERROR(fields.Finish());
  KVRELAY_ASSIGN_OR_RETURN(
      const std::string text,
      post.api.encoder->Decode("tokens", tokens, post.api.limits.vocab_size, skip_special_tokens));
  return post.Reply(OrderedJson{{"prompt", text}}.dump());
}

Route RouteOf(const std::string& path) {
  if (path == "/v1/completions") return Complete<ReadCompletion>;
  if (path == "/v1/chat/completions") return Complete<ReadChatCompletion>;
  if (path == "/tokenize") return Tokenize;
  return path == "/detokenize" ? Detokenize : nullptr;
}

// The first of the body's fields that the message names.
std::string ParamOf(const absl::Status& status, const OrderedJson& body) {
  const std::string message = ErrorText(MessageOf(status));
  for (const absl::string_view word : absl::StrSplit(message, absl::ByAnyChar(" .[:"))) {
    if (body.contains(Cat(word))) return Cat(word);
    if (word == "prompt" && body.contains("messages")) return "messages";
  }
  return "";
}

void Handle(const Api& api, Route route, const std::shared_ptr<HttpExchange>& exchange,
            const Caller& caller, TimePoint arrival) {
  if (exchange->hung_up().stop_requested())
    return exchange->Reply(HttpError(absl::CancelledError("the client closed its side")));
  const absl::StatusOr<OrderedJson> body = ParseOrderedJson(exchange->request().body);
  if (!body.ok()) return exchange->Reply(HttpError(body.status()));
  Fields fields(*body);
  absl::Status status = CheckModel(api, fields.Text("model").value_or(""));
  if (status.ok()) status = route({api, exchange, caller, arrival, fields});
  api.num_unknown_fields += fields.num_unknown();
  if (status.ok()) return;
  const std::string param = ParamOf(status, *body);
  exchange->Reply(IsPromptTooLong(status)
                      ? HttpError(400, MessageOf(status), param, "context_length_exceeded")
                      : HttpError(status, param));
}

HttpResponse DescribeModels(const Api& api, const std::string& path) {
  const OrderedJson model = {{"id", api.model},        {"object", "model"},
                             {"created", api.created}, {"owned_by", "kvrelay"},
                             {"root", api.root},       {"max_model_len", api.limits.max_tokens()}};
  if (path == kModels)
    return {200, OrderedJson{{"object", "list"}, {"data", OrderedJson::array({model})}}.dump(),
            kJsonType};
  const absl::Status status = CheckModel(api, PercentDecode(path.substr(kModels.size() + 1)));
  return status.ok() ? HttpResponse{200, model.dump(), kJsonType} : HttpError(status, "model");
}

}  // namespace

bool Serve(const Api& api, const std::shared_ptr<HttpExchange>& exchange) {
  const HttpRequest& request = exchange->request();
  const Route route = RouteOf(request.path);
  if (!route && request.path != kModels && !request.path.starts_with(Cat(kModels, "/")))
    return false;
  const absl::StatusOr<Caller> caller =
      api.gate.Admit(CallGate::kClient, [&](const char* name) { return request.Header(name); });
  const std::string method = route ? "POST" : "GET";
  if (!caller.ok()) {
    exchange->Reply(HttpError(caller.status()));
  } else if (request.method != method) {
    exchange->Reply(WrongMethod(method));
  } else if (!route) {
    exchange->Reply(DescribeModels(api, request.path));
  } else if (!api.text_work.Submit(
                 [&api, route, exchange, caller = *caller, arrival = Clock::now()] {
                   Handle(api, route, exchange, caller, arrival);
                 },
                 caller->tenant)) {
    exchange->Reply(HttpError(TooManyCalls()));
  }
  return true;
}

}  // namespace kvrelay::openai
