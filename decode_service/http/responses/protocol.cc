#include "decode_service/http/responses/protocol.h"

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "common/base/json_string.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/server/url.h"
#include "decode_service/http/call.h"
#include "decode_service/http/responses/input.h"
#include "decode_service/http/responses/request.h"
#include "decode_service/http/responses/writers.h"
#include "decode_service/serving/chat_truncation.h"
#include "decode_service/serving/serving.h"

namespace kvrelay::http::responses {
namespace {

// The store's id for a client's. One without the prefix gives an id that no response has.
std::string StoreIdOf(const std::string& id) {
  return id.starts_with(kIdPrefix) ? id.substr(kIdPrefix.size()) : "";
}

// The first sentence is OpenAI's, which some clients match.
std::string NotFoundText(const char* subject, const std::string& id) {
  return Cat(
      subject, " with id '", ToValidUtf8(id.substr(0, 128)),
      "' not found. It was not stored, or has been deleted, expired or made room for others.");
}

absl::Status InClientsWords(const absl::Status& status, const std::string& id) {
  return absl::IsNotFound(status) ? absl::NotFoundError(NotFoundText("Response", id)) : status;
}

// Joins the texts of two JSON lists.
std::string JoinLists(std::string_view first, std::string_view second) {
  if (first == "[]" || second == "[]") return Cat(first == "[]" ? second : first);
  return Cat(first.substr(0, first.size() - 1), ",", second.substr(1));
}

absl::StatusOr<Chat> ChatOf(const ApiContext& context, const ResponseRequest& asked,
                            std::string_view earlier_items, Fields& body) {
  const absl::StatusOr<OrderedJson> earlier = ParseOrderedJson(earlier_items);
  KVRELAY_RETURN_IF_ERROR(
      Annotate(earlier.status(), "previous_response_id has too long a history to continue"));
  Chat chat{.options = asked.options};
  KVRELAY_ASSIGN_OR_RETURN(chat.messages,
                           MessagesOf(asked.instructions, *earlier, asked.items, body));
  if (asked.truncates) {
    DropOldestTurns(*context.serving.encoder(),
                    context.serving.generator().engine().limits().max_tokens(),
                    asked.params.max_tokens, chat);
  }
  return chat;
}

std::shared_ptr<const ResponseHead> HeadOf(const ApiContext& context, ResponseRequest& asked,
                                           Tenant tenant, const ReplyOrigin& origin) {
  asked.echo["model"] = context.model.name;
  asked.echo["created_at"] = origin.created;
  asked.echo["store"] = asked.stores;
  // A caller who resumes names the origin, so without the tenant it could claim another's id.
  return std::make_shared<ResponseHead>(ResponseHead{
      ResponseIdOf(Cat(tenant, " ", origin.seed, " ", origin.created, " ", origin.request_id)),
      asked.echo.dump()});
}

// Generates the answer and stores it, on this thread. `items` are all those before the answer.
void RunCall(const StoredResponses& store, CallPlan plan, const GenerateRequest& generate,
             const std::shared_ptr<const ResponseHead>& head,
             const StoredResponses::Options& options, const std::string& items) {
  const Caller caller = plan.request().caller;
  const Delivery delivery = plan.delivery();
  const CallInlet call = plan.streams() ? StartCall(std::move(plan), MakeEventWriter(head))
                                        : StartCall(std::move(plan), MakeBodyWriter(head));
  // The writer goes at the client's pace, so the store needs a copy of its own.
  ResponseBuilder response(head);
  const auto on_steps = [&](GenerationUpdate update) {
    response.set_usage(update.usage);
    for (const ChoiceStep& step : update.resumed_steps) response.Add(step);
    for (const ChoiceStep& step : update.steps) response.Add(step);
    call.sink(0, std::move(update));
  };
  const auto describe = [&] {
    return ResponseTexts{JoinLists(items, response.OutputJson()), response.ToJson()};
  };
  const absl::Status outcome =
      store.Generate(caller, generate, delivery, options, on_steps, describe, call.cancel);
  call.sink(0, {.outcome = outcome});
}

absl::Status Create(const ApiContext& context, const ApiRequest& request, Fields& body) {
  const StoredResponses& store = context.serving.responses();
  CallPlan plan(request, body);
  plan.set_grammar_field("text");
  ResponseRequest asked = ReadRequest(body);
  KVRELAY_RETURN_IF_ERROR(body.Finish());
  asked.stores &= store.is_enabled();

  StoredResponses::Options options{.may_exist = !plan.received().ids.empty()};
  std::string_view earlier_items = "[]";
  if (asked.previous_id) {
    const absl::StatusOr<SessionPtr> parent =
        store.Find(request.caller, StoreIdOf(*asked.previous_id), request.exchange->hung_up());
    if (absl::IsNotFound(parent.status())) {
      request.Fail({400, NotFoundText("Previous response", *asked.previous_id),
                    "previous_response_id", "previous_response_not_found"});
      return absl::OkStatus();
    }
    KVRELAY_ASSIGN_OR_RETURN(options.parent, parent);
    earlier_items = options.parent->response->history;
  }

  GenerateRequest generate{.params = asked.params};
  KVRELAY_ASSIGN_OR_RETURN(generate.prompt, ChatOf(context, asked, earlier_items, body));
  // The response's id derives from the seed and the request id, so one of them must be random.
  if (generate.params.seed) generate.params.request_id = RandomId();
  KVRELAY_RETURN_IF_ERROR(plan.Prepare(generate));
  const std::shared_ptr<const ResponseHead> head =
      HeadOf(context, asked, request.caller.tenant, plan.origin());
  std::string items;
  if (asked.stores) {
    options.id = head->id;
    items = JoinLists(earlier_items, asked.items.dump());
    KVRELAY_RETURN_IF_ERROR(store.CheckSize(std::ssize(items) + std::ssize(head->settings)));
  }
  RunCall(store, std::move(plan), generate, head, options, items);
  return absl::OkStatus();
}

absl::Status Retrieve(const ApiContext& context, const ApiRequest& request, Fields& /*body*/) {
  for (const auto& [name, value] : ParseQuery(request.exchange->request().query)) {
    if (name == "stream" && value != "false") {
      return InvalidArgument(
          "stream is not supported for a stored response; to be able to resume a "
          "stream, create it with \"resumable\": true");
    }
  }
  const std::string& id = request.path_params[0];
  const absl::StatusOr<SessionPtr> found =
      context.serving.responses().Find(request.caller, StoreIdOf(id), request.exchange->hung_up());
  KVRELAY_RETURN_IF_ERROR(InClientsWords(found.status(), id));
  request.ReplyJson((*found)->response->reply);
  return absl::OkStatus();
}

absl::Status Delete(const ApiContext& context, const ApiRequest& request, Fields& /*body*/) {
  const std::string& id = request.path_params[0];
  KVRELAY_RETURN_IF_ERROR(
      InClientsWords(context.serving.responses().Delete(request.caller, StoreIdOf(id),
                                                        request.exchange->hung_up()),
                     id));
  request.ReplyJson(Cat(R"({"id":)", JsonString(id), R"(,"object":"response","deleted":true})"));
  return absl::OkStatus();
}

std::vector<Route> MakeRoutes(const ApiContext& context) {
  const auto shared = std::cref(context);
  return {{"POST", "/v1/responses", RouteThread::kResponse, std::bind_front(Create, shared)},
          {"GET", "/v1/responses/{id}", RouteThread::kSession, std::bind_front(Retrieve, shared)},
          {"DELETE", "/v1/responses/{id}", RouteThread::kSession, std::bind_front(Delete, shared)}};
}

}  // namespace

Protocol Describe() { return {.make_routes = MakeRoutes}; }

}  // namespace kvrelay::http::responses
