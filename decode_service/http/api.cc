#include "decode_service/http/api.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/engine/validate.h"
#include "common/net/error_text.h"
#include "common/server/http_errors.h"
#include "common/server/url.h"
#include "decode_service/http/call.h"
#include "decode_service/http/messages.h"
#include "decode_service/http/requests.h"
#include "decode_service/serving/serving.h"

namespace kvrelay::openai {
namespace {

constexpr std::string_view kModels = "/v1/models";
constexpr std::string_view kChatCompletions = "/v1/chat/completions";

// A folder is the same with a slash at its end, and a hub id with its default revision.
std::string_view PlainName(std::string_view model) {
  constexpr std::string_view kDefaultRevision = "@main";
  if (model.ends_with(kDefaultRevision)) model.remove_suffix(kDefaultRevision.size());
  while (model.ends_with('/')) model.remove_suffix(1);
  return model;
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

}  // namespace

Api::Api(Serving& serving, const CallGate& gate, const std::string& model, const std::string& root)
    : serving_(serving),
      gate_(gate),
      limits_(serving.generator().engine().limits()),
      model_(ToValidUtf8(model)),
      root_(ToValidUtf8(root)) {}

// A request for "org/name" takes any revision, and one for "org/name@REVISION" only that one.
absl::Status Api::CheckModel(const std::string& model) const {
  const std::string_view served = PlainName(model_);
  if (model.empty() || PlainName(model) == served || model == served.substr(0, served.find('@'))) {
    return absl::OkStatus();
  }
  return Error(absl::StatusCode::kNotFound, "model \"", model,
               "\" is not served here; this worker has \"", model_, "\" (--served-model-name)");
}

absl::Status Api::Complete(const Post& post, Fields& body) const {
  const HttpRequest& http = post.exchange->request();
  CompletionRequest request =
      http.path == kChatCompletions ? ReadChatCompletion(body) : ReadCompletion(body);
  KVRELAY_RETURN_IF_ERROR(body.Finish());
  request.batch.params.request_id = http.Header("x-request-id");
  request.batch.params.arrival = post.arrival;
  const Delivery delivery = request.format.streams ? Delivery::kStreamed : Delivery::kWhole;
  KVRELAY_ASSIGN_OR_RETURN(CompletionBatch batch,
                           serving_.inference().PrepareBatch(post.caller, request.batch, delivery));
  StartCall(post.exchange, post.caller, {request.format, std::move(batch), model_}, serving_);
  return absl::OkStatus();
}

absl::Status Api::Tokenize(const Post& post, Fields& body) const {
  Prompt prompt;
  bool add_special_tokens = false;
  if (body.Take("messages")) {
    RefuseUnsupported(body);
    prompt = ReadChat(body);
  } else {
    const std::optional<std::string> text = body.Text("prompt");
    add_special_tokens = body.Bool("add_special_tokens").value_or(true);
    if (!text) body.Fail("prompt", "or messages must be given");
    prompt = text.value_or("");
  }
  KVRELAY_RETURN_IF_ERROR(body.Finish());
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> tokens,
                           serving_.encoder()->Encode(prompt, add_special_tokens));
  // As JSON values, millions of tokens would take four times the memory of their text.
  post.exchange->Reply(
      {200,
       Cat(R"({"count":)", tokens.size(), R"(,"max_model_len":)", limits_.max_tokens(),
           R"(,"tokens":[)", absl::StrJoin(tokens, ","), "]}"),
       kJsonType});
  return absl::OkStatus();
}

absl::Status Api::Detokenize(const Post& post, Fields& body) const {
  if (!body.Take("tokens")) body.Fail("tokens", "is missing");
  const std::vector<Token> tokens = body.Tokens("tokens");
  const bool skip_special_tokens = body.Bool("skip_special_tokens").value_or(false);
  KVRELAY_RETURN_IF_ERROR(body.Finish());
  KVRELAY_ASSIGN_OR_RETURN(
      const std::string text,
      serving_.encoder()->Decode("tokens", tokens, limits_.vocab_size, skip_special_tokens));
  post.exchange->Reply({200, OrderedJson{{"prompt", text}}.dump(), kJsonType});
  return absl::OkStatus();
}

Api::Route Api::RouteOf(const std::string& path) {
  if (path == "/v1/completions" || path == kChatCompletions) return &Api::Complete;
  if (path == "/tokenize") return &Api::Tokenize;
  return path == "/detokenize" ? &Api::Detokenize : nullptr;
}

void Api::Handle(Route route, const Post& post) {
  HttpExchange& exchange = *post.exchange;
  if (exchange.hung_up().stop_requested()) {
    return exchange.Reply(HttpError(absl::CancelledError("the client closed its side")));
  }
  const absl::StatusOr<OrderedJson> json = ParseOrderedJson(exchange.request().body);
  if (!json.ok()) return exchange.Reply(HttpError(json.status()));
  Fields body(*json);
  absl::Status status = CheckModel(body.Text("model").value_or(""));
  if (status.ok()) status = (this->*route)(post, body);
  num_unknown_fields_ += body.num_unknown();
  if (status.ok()) return;
  const std::string param = ParamOf(status, *json);
  exchange.Reply(IsPromptTooLong(status)
                     ? HttpError(400, MessageOf(status), param, "context_length_exceeded")
                     : HttpError(status, param));
}

HttpResponse Api::DescribeModels(const std::string& path) const {
  const OrderedJson model = {{"id", model_},        {"object", "model"},
                             {"created", created_}, {"owned_by", "kvrelay"},
                             {"root", root_},       {"max_model_len", limits_.max_tokens()}};
  if (path == kModels)
    return {200, OrderedJson{{"object", "list"}, {"data", OrderedJson::array({model})}}.dump(),
            kJsonType};
  const absl::Status status = CheckModel(PercentDecode(path.substr(kModels.size() + 1)));
  return status.ok() ? HttpResponse{200, model.dump(), kJsonType} : HttpError(status, "model");
}

bool Api::Serve(const std::shared_ptr<HttpExchange>& exchange) {
  const HttpRequest& request = exchange->request();
  const Route route = RouteOf(request.path);
  if (!route && request.path != kModels && !request.path.starts_with(Cat(kModels, "/")))
    return false;
  const absl::StatusOr<Caller> caller =
      gate_.Admit(CallGate::kClient, [&](const char* name) { return request.Header(name); });
  const std::string method = route ? "POST" : "GET";
  if (!caller.ok()) {
    exchange->Reply(HttpError(caller.status()));
  } else if (request.method != method) {
    exchange->Reply(WrongMethod(method));
  } else if (!route) {
    exchange->Reply(DescribeModels(request.path));
  } else {
    const Post post{exchange, *caller, Clock::now()};
    const auto handle = [this, route, post] { Handle(route, post); };
    if (!serving_.text_threads().Submit(handle, caller->tenant)) {
      exchange->Reply(HttpError(TooManyCalls()));
    }
  }
  return true;
}

}  // namespace kvrelay::openai
