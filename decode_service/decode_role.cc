#include "decode_service/decode_role.h"

#include <grpcpp/impl/service_type.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/transfer/prefill_server.h"
#include "decode_service/grpc/inference_service.h"
#include "decode_service/grpc/session_service.h"
#include "decode_service/http/router.h"
#include "decode_service/http_protocols.h"
#include "decode_service/migration/peer_service.h"
#include "decode_service/migration/session_fleet.h"
#include "decode_service/routing/worker_list.h"
#include "decode_service/serving/serving.h"

namespace kvrelay {
namespace {

MetricsPage::Values ByCause(const StatusCounts& fallbacks) {
  using Code = absl::StatusCode;
  MetricsPage::Values values = {{"unreachable", fallbacks.Of(Code::kUnavailable)},
                                {"timeout", fallbacks.Of(Code::kDeadlineExceeded)},
                                {"damaged", fallbacks.Of(Code::kDataLoss)},
                                {"mismatch", fallbacks.Of(Code::kFailedPrecondition)},
                                {"overloaded", fallbacks.Of(Code::kResourceExhausted)}};
  int64_t num_others = fallbacks.total();
  for (const auto& [cause, count] : values) num_others -= count;
  values.emplace_back("other", num_others);
  return values;
}

// A session shows only to its owner, so after keys are turned on or off it would seem to be gone.
void WarnOfHiddenSessions(const SessionTable& table, bool has_keys) {
  const auto num_hidden = std::ranges::count_if(
      table.InspectAll(OwnershipState::kOwned),
      [&](const auto& entry) { return (entry.session->tenant == kNoTenant) == has_keys; });
  if (num_hidden == 0) return;
  LogWarning(num_hidden,
             has_keys ? " sessions were made without a key, and show only to a key whose owner is -"
                      : " sessions were made with keys, and show only with --api-keys-file");
}

void AddGenerationMetrics(const EngineStats& stats, MetricsPage& page) {
  const EngineTotals& totals = stats.totals;
  page.Counter("generated_tokens", "Tokens sampled.", totals.num_generated_tokens);
  page.Counter("draft_tokens", "Drafts verified.", totals.num_draft_tokens);
  page.Counter("accepted_draft_tokens", "Drafts that were right.", totals.num_accepted_tokens);
  page.Counter("remote_tokens", "Prompt tokens whose KV a prefill worker sent.",
               totals.num_remote_tokens);
  page.Counter("kv_bytes_received", "KV payload received.", totals.kv_bytes_received);
  page.Counter("kv_bytes_uploaded", "Sessions' KV sent to prefill workers.",
               totals.kv_bytes_uploaded);
  page.Counter("fallbacks", "Failed hand-offs whose rest was computed here.",
               totals.fallbacks.total());
  page.Counter("fallback_causes", "The same, by cause.", "cause", ByCause(totals.fallbacks));
  page.Counter("preemptions", "Choices that gave up their pages to older ones.",
               stats.num_preemptions);
  page.Distribution("first_token_seconds", "From a request's arrival to its first token.",
                    totals.first_token);
  page.Distribution("token_gap_seconds", "Between two tokens of a choice.", totals.token_gap);
  page.Distribution("handoff_seconds", "From a hand-off's start to its end.", totals.handoff);
  page.Distribution("transfer_seconds",
                    "The part of a hand-off that queueing and computing did not hide.",
                    totals.transfer);
}

void AddGrammarMetrics(const GrammarCompiler::Stats& stats, MetricsPage& page) {
  page.Counter("grammars", "Constraints that were compiled, failed to, or were in the cache.",
               "outcome",
               {{"compiled", stats.num_compiled},
                {"failed", stats.num_failed},
                {"cached", stats.num_cache_hits}});
  page.Gauge("grammar_waits", "Requests that wait for their grammar.", stats.num_waiting);
  page.Gauge("grammar_cache_bytes", "The size of the cached grammars.", stats.cache_bytes);
}

// Puts the parts of a decode worker together: the sessions, the serving layer on top of them, and
// the gRPC and HTTP adapters on top of that.
class DecodeRole final : public Role {
 public:
  DecodeRole(const RoleContext& context, const PromptEncoder& encoder,
             const RemotePrefillOptions& remote, const std::vector<Address>& peers,
             const GenerationDefaults& defaults)
      : context_(context),
        encoder_(encoder.WithLimits(context.engine.limits())),
        prefill_workers_(remote.workers),
        has_source_(!remote.workers.empty() || !peers.empty()),
        remote_(remote, peers, context),
        workers_(remote_.fleet(), context),
        generator_(context.engine, encoder_->tokenizer(), source(), defaults) {}

  absl::Status Open(SessionOptions options, std::vector<Address> peers) {
    const WorkerOptions& worker = context_.options;
    options.claim_timeout = worker.stall_timeout;
    KVRELAY_ASSIGN_OR_RETURN(
        sessions_, Sessions::Open(context_.engine, encoder_->tokenizer(), source(), options));
    WarnOfHiddenSessions(sessions_->table(), !worker.api_keys_file.empty());
    fleet_.emplace(*sessions_, context_, std::move(peers));
    serving_.emplace(encoder_, generator_, *sessions_, *fleet_, worker.engine.max_requests);

    inference_service_ = CreateInferenceService(*serving_, workers_, context_, prefill_workers_);
    session_service_ = CreateSessionService(*serving_, *sessions_, *fleet_, context_);
    if (fleet_->has_peers()) {
      peer_service_ = CreatePeerService(*sessions_, *fleet_, context_);
      prefill_server_ = context_.CreatePrefillServer();
    }
    const http::ServedModel model{
        ToValidUtf8(worker.served_model_name.empty() ? worker.model : worker.served_model_name),
        ToValidUtf8(worker.model)};
    router_.emplace(
        HttpProtocols(),
        http::ApiContext{*serving_, *sessions_, *fleet_, workers_, model, worker.stall_timeout},
        context_.gate);
    return absl::OkStatus();
  }

  std::vector<NamedService> services() override {
    std::vector<NamedService> services = {{*inference_service_, kInferenceServiceName},
                                          {*session_service_, kSessionServiceName}};
    if (peer_service_) services.push_back({*peer_service_, kPeerServiceName});
    if (prefill_server_) services.push_back(prefill_server_->service());
    return services;
  }

  bool ServeHttp(const std::shared_ptr<HttpExchange>& exchange) override {
    return router_->Serve(exchange);
  }

  int64_t CountRefusedCalls() const override { return serving_->num_refused(); }

  void AddMetrics(const EngineStats& stats, MetricsPage& page) const override {
    AddGenerationMetrics(stats, page);
    AddGrammarMetrics(generator_.grammar_stats(), page);
    page.Counter("ignored_fields", "Unknown fields in HTTP requests.",
                 router_->num_unknown_fields());
    remote_.AddMetrics(page);
    const PrefillServer::Totals served =
        prefill_server_ ? prefill_server_->totals() : PrefillServer::Totals();
    page.Counter("peer_handoffs", "Hand-offs that this worker has begun for its peers.",
                 served.num_handoffs);
    page.Counter("kv_bytes_sent", "KV payload sent.", served.num_bytes_sent);
    fleet_->AddMetrics(page);
  }

  void Drain(const std::stop_token& stop) override { fleet_->Drain(stop); }
  absl::Status CheckNothingIsLost() const override { return fleet_->CheckNothingIsLost(); }

 private:
  KvSource* source() { return has_source_ ? &remote_ : nullptr; }

  const RoleContext context_;
  const std::shared_ptr<const PromptEncoder> encoder_;
  const std::vector<Address> prefill_workers_;
  const bool has_source_;
  RemotePrefill remote_;
  WorkerList workers_;
  Generator generator_;
  std::unique_ptr<Sessions> sessions_;
  std::optional<SessionFleet> fleet_;
  std::unique_ptr<grpc::Service> inference_service_;
  std::unique_ptr<grpc::Service> session_service_;
  std::unique_ptr<grpc::Service> peer_service_;
  std::unique_ptr<PrefillServer> prefill_server_;
  std::optional<http::Router> router_;
  // This comes last, since the calls on its threads use all of the above.
  std::optional<Serving> serving_;
};

}  // namespace

RoleFactory DecodeRoleFactory(std::shared_ptr<const PromptEncoder> encoder,
                              RemotePrefillOptions remote, SessionOptions sessions,
                              std::vector<Address> peers, GenerationDefaults defaults) {
  return [encoder = std::move(encoder), remote = std::move(remote), sessions = std::move(sessions),
          peers = std::move(peers), defaults = std::move(defaults)](
             const RoleContext& context) -> absl::StatusOr<std::unique_ptr<Role>> {
    auto role = std::make_unique<DecodeRole>(context, *encoder, remote, peers, defaults);
    KVRELAY_RETURN_IF_ERROR(role->Open(sessions, peers));
    return role;
  };
}

}  // namespace kvrelay
