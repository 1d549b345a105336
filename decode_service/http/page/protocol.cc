#include "decode_service/http/page/protocol.h"

#include "common/base/json.h"
#include "common/base/status.h"
#include "common/net/error_text.h"
#include "decode_service/http/sessions/proto_json.h"
#include "decode_service/routing/worker_list.h"
#include "decode_service/serving/serving.h"

namespace kvrelay::http::page {
namespace {

const char* StateOf(const RequestLog::Entry& entry) {
  if (!entry.outcome) return "running";
  if (entry.outcome->ok()) return "ok";
  return absl::IsCancelled(*entry.outcome) ? "cancelled" : "failed";
}

OrderedJson JsonOf(const RequestLog::Entry& entry) {
  const auto& [request_id, arrival, usage, timing, outcome] = entry;
  return {{"request_id", request_id},
          {"state", StateOf(entry)},
          {"error", outcome ? ErrorText(MessageOf(*outcome)) : ""},
          {"age_ms", ToMillis(Clock::now() - arrival)},
          {"queue_ms", ToMillis(timing.queue)},
          {"prefill_ms", ToMillis(timing.prefill)},
          {"transfer_ms", ToMillis(timing.transfer)},
          {"first_token_ms", ToMillis(timing.first_token)},
          {"total_ms", ToMillis(timing.total)},
          {"prompt_tokens", usage.num_prompt_tokens},
          {"cached_tokens", usage.num_cached_tokens},
          {"remote_tokens", usage.num_remote_tokens},
          {"completion_tokens", usage.num_completion_tokens},
          {"fallback", ErrorText(usage.fallback)}};
}

std::vector<Route> MakeRoutes(const ApiContext& context) {
  const auto list_workers = [&context](const ApiRequest& request, Fields&) {
    return sessions::ReplyMessage(request, context.workers.Get());
  };
  const auto list_requests = [&context](const ApiRequest& request, Fields&) {
    OrderedJson requests = OrderedJson::array();
    for (const RequestLog::Entry& entry :
         context.serving.generator().log().EntriesOf(request.caller.tenant)) {
      requests.push_back(JsonOf(entry));
    }
    request.ReplyJson(OrderedJson{{"requests", std::move(requests)}}.dump());
    return absl::OkStatus();
  };
  return {{"GET", "/v1/workers", RouteThread::kSession, list_workers},
          {"GET", "/v1/requests", RouteThread::kServer, list_requests}};
}

}  // namespace

Protocol Describe() { return {.make_routes = MakeRoutes}; }

}  // namespace kvrelay::http::page
