#include "decode_service/http/openai/protocol.h"

#include <absl/strings/str_join.h>

#include <ctime>
#include <functional>

#include "common/base/status.h"
#include "common/server/http_errors.h"
#include "decode_service/http/call.h"
#include "decode_service/http/openai/constraints.h"
#include "decode_service/http/openai/messages.h"
#include "decode_service/http/openai/requests.h"
#include "decode_service/http/openai/tools.h"
#include "decode_service/http/openai/writers.h"
#include "decode_service/serving/serving.h"

namespace kvrelay::http::openai {
namespace {

EngineLimits LimitsOf(const ApiContext& context) {
  return context.serving.generator().engine().limits();
}

absl::Status Complete(CompletionRequest (*read)(Fields&), const ApiContext& context,
                      const ApiRequest& request, Fields& body) {
  const Inference& inference = context.serving.inference();
  CallPlan plan(request, body);
  CompletionRequest asked = read(body);
  KVRELAY_RETURN_IF_ERROR(body.Finish());
  plan.set_grammar_field(std::move(asked.grammar_field));
  KVRELAY_ASSIGN_OR_RETURN(CompletionBatch batch,
                           plan.PrepareBatch(inference, std::move(asked.batch)));
  const auto completion = std::make_shared<const Completion>(
      Completion{asked.format, std::move(batch), context.model.name, plan.origin().created,
                 context.serving.encoder()});
  const CallInlet call = asked.format.streams
                             ? StartCall(std::move(plan), MakeChunkWriter(completion))
                             : StartCall(std::move(plan), MakeAnswerWriter(completion));
  inference.StartBatch(completion->batch, call.sink, call.cancel);
  return absl::OkStatus();
}

absl::Status Tokenize(const ApiContext& context, const ApiRequest& request, Fields& body) {
  Prompt prompt;
  bool add_special_tokens = false;
  if (body.Take("messages")) {
    RefuseUnsupported(body);
    ReadConstraint(body);  // It is no part of the prompt.
    prompt = ReadChat(body);
  } else {
    const std::optional<std::string> text = body.Text("prompt");
    add_special_tokens = body.Bool("add_special_tokens").value_or(true);
    if (!text) body.Fail("prompt", "or messages must be given");
    RefuseTools(body);
    prompt = text.value_or("");
  }
  KVRELAY_RETURN_IF_ERROR(body.Finish());
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> tokens,
                           context.serving.encoder()->Encode(prompt, add_special_tokens));
  // As JSON values, millions of tokens would take four times the memory of their text.
  request.ReplyJson(Cat(R"({"count":)", tokens.size(), R"(,"max_model_len":)",
                        LimitsOf(context).max_tokens(), R"(,"tokens":[)",
                        absl::StrJoin(tokens, ","), "]}"));
  return absl::OkStatus();
}

absl::Status Detokenize(const ApiContext& context, const ApiRequest& request, Fields& body) {
  if (!body.Take("tokens")) body.Fail("tokens", "is missing");
  const std::vector<Token> tokens = body.Tokens("tokens");
  const bool skip_special_tokens = body.Bool("skip_special_tokens").value_or(false);
  KVRELAY_RETURN_IF_ERROR(body.Finish());
  KVRELAY_ASSIGN_OR_RETURN(
      const std::string text,
      context.serving.encoder()->Decode("tokens", tokens, LimitsOf(context).vocab_size,
                                        skip_special_tokens));
  request.ReplyJson(OrderedJson{{"prompt", text}}.dump());
  return absl::OkStatus();
}

absl::Status DescribeModels(std::time_t created, const ApiContext& context,
                            const ApiRequest& request, Fields& /*body*/) {
  const OrderedJson model = {
      {"id", context.model.name},   {"object", "model"},
      {"created", created},         {"owned_by", "kvrelay"},
      {"root", context.model.root}, {"max_model_len", LimitsOf(context).max_tokens()}};
  if (request.path_params.empty()) {
    request.ReplyJson(
        OrderedJson{{"object", "list"}, {"data", OrderedJson::array({model})}}.dump());
  } else if (const absl::Status status = context.model.Check(request.path_params[0]); status.ok()) {
    request.ReplyJson(model.dump());
  } else {
    request.Fail(FailureOf(status, "model"));
  }
  return absl::OkStatus();
}

std::vector<Route> MakeRoutes(const ApiContext& context) {
  const auto shared = std::cref(context);
  const Route::Handler models = std::bind_front(DescribeModels, std::time(nullptr), shared);
  return {{"POST", "/v1/completions", RouteThread::kText,
           std::bind_front(Complete, ReadCompletion, shared)},
          {"POST", "/v1/chat/completions", RouteThread::kText,
           std::bind_front(Complete, ReadChatCompletion, shared)},
          {"POST", "/tokenize", RouteThread::kText, std::bind_front(Tokenize, shared)},
          {"POST", "/detokenize", RouteThread::kText, std::bind_front(Detokenize, shared)},
          {"GET", "/v1/models", RouteThread::kServer, models},
          {"GET", "/v1/models/{name...}", RouteThread::kServer, models}};
}

}  // namespace

Protocol Describe() { return {.make_routes = MakeRoutes}; }

}  // namespace kvrelay::http::openai
