#include "decode_service/http/anthropic/protocol.h"

#include <functional>
#include <utility>

#include "common/base/status.h"
#include "common/engine/validate.h"
#include "decode_service/http/anthropic/requests.h"
#include "decode_service/http/anthropic/writers.h"
#include "decode_service/http/call.h"
#include "decode_service/serving/serving.h"

namespace kvrelay::http::anthropic {
namespace {

// Anthropic's clients know a prompt that is too long by this wording, and read from its two numbers
// how much to drop. `refusal` lacks the first, since tokenising stops at the limit.
absl::Status InAnthropicsWords(const absl::Status& refusal, const ApiContext& context,
                               const Chat& chat) {
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> tokens,
                           context.serving.encoder()->EncodeChat(chat));
  const int max_prompt_tokens = context.serving.generator().engine().limits().max_tokens() - 1;
  if (std::ssize(tokens) <= max_prompt_tokens) return refusal;
  return PromptTooLong(Cat(tokens.size(), " tokens > ", max_prompt_tokens,
                           " maximum; shorten it, or see --max-context and --kv-memory"));
}

absl::Status CreateMessage(const ApiContext& context, const ApiRequest& request, Fields& body) {
  if (body.TakeUnlessOff("thread")) {
    request.Fail(
        {.status = 400,
         .message = "thread is not supported: send the whole conversation, whose prefix is cached",
         .code = kThreadUnsupported});
    return absl::OkStatus();
  }
  const Inference& inference = context.serving.inference();
  CallPlan plan(request, body);
  const MessagesRequest asked = ReadMessagesRequest(body);
  if (!asked.params.max_tokens) body.Fail("max_tokens", "is missing");
  KVRELAY_RETURN_IF_ERROR(body.Finish());
  // A max_tokens of 0 only fills the prefix cache, which a batch allows if it echoes.
  const absl::StatusOr<CompletionBatch> batch = plan.PrepareBatch(
      inference,
      {.prompts = {asked.chat}, .params = asked.params, .echoes = asked.params.max_tokens == 0});
  if (IsPromptTooLong(batch.status())) {
    return InAnthropicsWords(batch.status(), context, asked.chat);
  }
  KVRELAY_RETURN_IF_ERROR(batch.status());

  MessageSettings settings{.id = Cat("msg_", plan.origin().request_id),
                           .model = context.model.name,
                           .max_tokens = *asked.params.max_tokens,
                           .has_stop_sequences = asked.params.stop_strings.has_value(),
                           .omits_thinking = asked.omits_thinking};
  const CallInlet call = plan.streams()
                             ? StartCall(std::move(plan), MakeEventWriter(std::move(settings)))
                             : StartCall(std::move(plan), MakeBodyWriter(std::move(settings)));
  inference.StartBatch(*batch, call.sink, call.cancel);
  return absl::OkStatus();
}

absl::Status CountTokens(const ApiContext& context, const ApiRequest& request, Fields& body) {
  const MessagesRequest asked = ReadMessagesRequest(body);
  KVRELAY_RETURN_IF_ERROR(body.Finish());
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> tokens,
                           context.serving.encoder()->EncodeChat(asked.chat));
  request.ReplyJson(Cat(R"({"input_tokens":)", tokens.size(), "}"));
  return absl::OkStatus();
}

std::vector<Route> MakeRoutes(const ApiContext& context) {
  const auto shared = std::cref(context);
  return {{"POST", "/v1/messages", RouteThread::kText, std::bind_front(CreateMessage, shared)},
          {"POST", "/v1/messages/count_tokens", RouteThread::kText,
           std::bind_front(CountTokens, shared)}};
}

}  // namespace

Protocol Describe() {
  return {.make_routes = MakeRoutes, .error_shape = AnthropicError, .root = "/v1/messages"};
}

}  // namespace kvrelay::http::anthropic
