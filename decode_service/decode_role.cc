#include "decode_service/decode_role.h"

#include <algorithm>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/version.h"
#include "common/engine/validate.h"
#include "common/net/convert.h"
#include "common/server/server_call.h"
#include "common/text/utf8.h"
#include "decode_service/grpc/generate_call.h"
#include "decode_service/grpc/interaction.h"
#include "decode_service/grpc/session_service.h"
#include "decode_service/http/api.h"
#include "decode_service/migration/peer_service.h"
#include "kvrelay/v1/inference.grpc.pb.h"

namespace kvrelay {
namespace {

using Context = grpc::CallbackServerContext;

constexpr int kTextThreads = 4;
// A thread outlives its reply for a moment, and short calls should pass when the engine is full.
constexpr int kSpareThreads = 8;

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
      table.InspectAll(Standing::kOwned),
      [&](const auto& entry) { return (entry.session->tenant == kNoTenant) == has_keys; });
  if (num_hidden == 0) return;
  LogWarning(num_hidden,
             has_keys ? " sessions were made without a key, and show only to a key whose owner is -"
                      : " sessions were made with keys, and show only with --api-keys-file");
}

class DecodeRole final : public Role, private v1::InferenceService::CallbackService {
 public:
  DecodeRole(const RoleContext& context, const PromptEncoder& encoder,
             const RemotePrefillOptions& remote, const GenerationDefaults& defaults)
      : context_(context),
        encoder_(encoder.WithLimits(context.engine.limits())),
        prefill_workers_(remote.workers),
        remote_(remote, context),
        generator_(context.engine, encoder_->tokenizer(),
                   remote.workers.empty() ? nullptr : &remote_, defaults),
        api_{encoder_,
             generator_,
             text_work_,
             context.gate,
             context.engine.limits(),
             context.options.engine.max_jobs,
             ToValidUtf8(context.options.served_model_name.empty()
                             ? context.options.model
                             : context.options.served_model_name),
             ToValidUtf8(context.options.model)},
        text_work_(kTextThreads, context.options.engine.max_jobs),
        session_work_(context.options.engine.max_jobs + kSpareThreads, /*max_waiting=*/0),
        interactions_(context.options.engine.max_jobs + kSpareThreads, /*max_waiting=*/0) {}

  absl::Status OpenSessions(SessionOptions options, std::vector<Address> peers) {
    options.patience = context_.options.stall_timeout;
    KVRELAY_ASSIGN_OR_RETURN(sessions_, Sessions::Open(context_.engine, generator_, options));
    WarnOfHiddenSessions(sessions_->table(), !context_.options.api_keys_file.empty());
    fleet_.emplace(*sessions_, context_, std::move(peers));
    session_service_ = CreateSessionService(call_context(), *fleet_);
    if (fleet_->has_peers()) peer_service_ = CreatePeerService(*sessions_, *fleet_, context_);
    return absl::OkStatus();
  }

  std::vector<NamedService> services() override {
    std::vector<NamedService> services = {{*this, v1::InferenceService::service_full_name()},
                                          {*session_service_, kSessionServiceName}};
    if (peer_service_) services.push_back({*peer_service_, kPeerServiceName});
    return services;
  }

  int64_t CountRefusedCalls() const override {
    return text_work_.num_refused() + session_work_.num_refused() + interactions_.num_refused();
  }

  void AddMetrics(const EngineStats& stats, MetricsPage& page) const override {
    const EngineTotals& totals = stats.totals;
    page.Counter("generated_tokens", "Tokens sampled.", totals.num_generated_tokens);
    page.Counter("draft_tokens", "Drafts verified.", totals.num_draft_tokens);
    page.Counter("accepted_draft_tokens", "Drafts that were right.", totals.num_accepted_tokens);
    page.Counter("remote_tokens", "Prompt tokens whose KV a prefill worker sent.",
                 totals.num_remote_tokens);
    page.Counter("kv_bytes_received", "KV payload received.", totals.kv_bytes_received);
    page.Counter("kv_bytes_uploaded", "Sessions' KV sent to prefill workers.",
                 totals.kv_bytes_uploaded);
    page.Counter("handoffs", "Hand-offs begun.", totals.num_handoffs);
    page.Counter("fallbacks", "Failed hand-offs whose rest was computed here.",
                 totals.fallbacks.total());
    page.Counter("fallback_causes", "The same, by cause.", "cause", ByCause(totals.fallbacks));
    page.Counter("preemptions", "Choices that gave up their pages to older ones.",
                 stats.num_preemptions);
    page.Counter("ignored_fields", "Unknown fields in HTTP requests.", api_.num_unknown_fields);
    page.Distribution("first_token_seconds", "From a request's arrival to its first token.",
                      totals.first_token);
    page.Distribution("token_gap_seconds", "Between two tokens of a choice.", totals.token_gap);
    page.Distribution("handoff_seconds", "From a hand-off's start to its end.", totals.handoff);
    page.Distribution("transfer_seconds",
                      "The part of a hand-off that queueing and computing did not hide.",
                      totals.transfer);
    remote_.AddMetrics(page);
    fleet_->AddMetrics(page);
  }

  void Vacate(const std::stop_token& stop) override { fleet_->Vacate(stop); }
  absl::Status CheckNothingIsLost() const override { return fleet_->CheckNothingIsLost(); }

  bool ServeHttp(const std::shared_ptr<HttpExchange>& exchange) override {
    return openai::Serve(api_, exchange);
  }

 private:
  GenerateContext call_context() {
    return {*encoder_,
            generator_,
            *sessions_,
            text_work_,
            session_work_,
            interactions_,
            context_.options.stall_timeout,
            context_.gate};
  }

  grpc::ServerUnaryReactor* ReplyAfter(Context* call, WorkQueue& threads,
                                       absl::AnyInvocable<absl::Status()> work) const {
    return kvrelay::ReplyAfter(context_.gate, CallGate::kClient, *call, threads,
                               [work = std::move(work)](auto&&...) mutable { return work(); });
  }

  // Answers at once with what `fill` has written.
  grpc::ServerUnaryReactor* Reply(Context* call, absl::FunctionRef<void()> fill) const {
    const absl::Status status = Admit(context_.gate, CallGate::kClient, *call).status();
    if (status.ok()) fill();
    return ReplyNow(*call, status);
  }

  grpc::ServerUnaryReactor* Generate(Context* context, const v1::GenerateRequest* request,
                                     v1::GenerateResponse* response) override {
    return StartUnaryGenerate(call_context(), *context, *request, *response);
  }

  StreamReactor* GenerateStream(Context* context, const v1::GenerateRequest* request) override {
    return StartStreamingGenerate(call_context(), *context, *request);
  }

  InteractReactor* Interact(Context* context) override {
    return StartInteraction(call_context(), *context);
  }

  grpc::ServerUnaryReactor* Embed(Context* context, const v1::EmbedRequest* request,
                                  v1::EmbedResponse* response) override {
    return ReplyAfter(context, session_work_,
                      [this, request, response]() { return Embed(*request, *response); });
  }

  absl::Status Embed(const v1::EmbedRequest& request, v1::EmbedResponse& response) const {
    std::vector<Token> tokens(request.token_ids().ids().begin(), request.token_ids().ids().end());
    const ModelInfo& info = context_.engine.model_info();
    const int limit = static_cast<int>(kMaxMessageBytes / sizeof(float) / info.hidden_size);
    if (request.has_text()) {
      auto encoded =
          encoder_->tokenizer().Encode(request.text(), /*add_special_tokens=*/true, limit);
      if (!encoded.ok()) return InvalidArgument("cannot embed: ", encoded.status().message());
      tokens = *std::move(encoded);
    }
    KVRELAY_RETURN_IF_ERROR(ValidateTokens("token_ids", tokens, info.vocab_size));
    if (std::ssize(tokens) > limit) {
      return InvalidArgument(tokens.size(), " tokens are too many for one reply; embed at most ",
                             limit);
    }
    response.mutable_token_ids()->Add(tokens.begin(), tokens.end());
    v1::Embeddings& embeddings = *response.mutable_embeddings();
    embeddings.set_hidden_size(info.hidden_size);
    context_.engine.Call([&](SessionKvCache&, Model& model) {
      for (std::span<const Token> rest = tokens; !rest.empty();) {
        const size_t count = std::min(Model::kMaxEmbeddedTokens, rest.size());
        const std::span<const float> values = model.Embed(rest.first(count));
        embeddings.mutable_values()->Add(values.begin(), values.end());
        rest = rest.subspan(count);
      }
    });
    return absl::OkStatus();
  }

  grpc::ServerUnaryReactor* Tokenize(Context* context, const v1::TokenizeRequest* request,
                                     v1::TokenizeResponse* response) override {
    return ReplyAfter(context, text_work_, [this, request, response]() -> absl::Status {
      const bool add_special = !request->has_add_special_tokens() || request->add_special_tokens();
      KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> tokens,
                               request->has_chat()
                                   ? encoder_->EncodeChat(request->chat())
                                   : encoder_->EncodeText(request->text(), add_special));
      response->mutable_token_ids()->Add(tokens.begin(), tokens.end());
      return absl::OkStatus();
    });
  }

  grpc::ServerUnaryReactor* Detokenize(Context* context, const v1::DetokenizeRequest* request,
                                       v1::DetokenizeResponse* response) override {
    return ReplyAfter(context, text_work_, [this, request, response]() -> absl::Status {
      KVRELAY_ASSIGN_OR_RETURN(
          *response->mutable_text(),
          encoder_->Decode("token_ids", AsSpan(request->token_ids()),
                           context_.engine.limits().vocab_size, request->skip_special_tokens()));
      return absl::OkStatus();
    });
  }

  grpc::ServerUnaryReactor* GetModelInfo(Context* context, const v1::GetModelInfoRequest*,
                                         v1::GetModelInfoResponse* response) override {
    return Reply(context, [&] { DescribeModel(response); });
  }

  void DescribeModel(v1::GetModelInfoResponse* response) const {
    const ModelInfo& model = context_.engine.model_info();
    response->set_model(ToValidUtf8(context_.options.model));
    response->set_architecture(model.architecture);
    response->set_num_parameters(model.num_parameters);
    response->set_vocab_size(model.vocab_size);
    response->set_max_context(context_.engine.limits().max_tokens());
    response->set_num_layers(model.num_layers);
    response->set_num_heads(model.num_heads);
    response->set_num_kv_heads(model.num_kv_heads);
    response->set_head_dim(model.head_dim);
    response->set_hidden_size(model.hidden_size);
    for (const Token token : generator_.eos_tokens()) response->add_eos_token_ids(token);
    response->set_has_chat_template(encoder_->has_chat_template());
    *response->mutable_fingerprint() = ToProto(model.fingerprint);
    response->set_kv_dtype(ToProto(context_.options.kv_dtype));
    response->set_numerics_id(context_.numerics_id);
    response->set_version(Version());
    response->set_num_threads(context_.options.num_threads);
    for (const Address& worker : prefill_workers_) response->add_prefill_workers(worker.ToString());
    response->set_weight_bytes(model.weight_bytes);
    response->set_load_seconds(model.load_seconds);
    for (const Placement& part : model.placement) {
      v1::Placement& placement = *response->add_placement();
      placement.set_device(part.device);
      placement.set_first_layer(part.first_layer);
      placement.set_num_layers(part.num_layers);
      placement.set_weight_bytes(part.weight_bytes);
      placement.set_offloaded(!part.is_accelerator && !context_.options.offload_dir.empty());
    }
  }

  grpc::ServerUnaryReactor* GetCacheStats(Context* context, const v1::GetCacheStatsRequest*,
                                          v1::GetCacheStatsResponse* response) override {
    return Reply(context, [&] { DescribeCache(response); });
  }

  void DescribeCache(v1::GetCacheStatsResponse* response) const {
    const Engine& engine = context_.engine;
    const EngineStats stats = engine.stats();
    response->set_page_size(engine.limits().page_size);
    response->set_page_bytes(engine.geometry().PageBytes());
    response->set_total_pages(engine.limits().num_pages);
    response->set_free_pages(stats.pages.num_free);
    response->set_cached_pages(stats.pages.num_cached);
    response->set_in_use_pages(stats.pages.num_in_use);
    response->set_shared_pages(stats.pages.num_shared);
    response->set_running_requests(stats.num_running);
    response->set_waiting_requests(stats.num_queued);
    response->set_prompt_tokens(stats.totals.num_prompt_tokens);
    response->set_cached_tokens(stats.totals.num_cached_tokens);
    response->set_remote_tokens(stats.totals.num_remote_tokens);
    response->set_generated_tokens(stats.totals.num_generated_tokens);
    response->set_kv_bytes_received(stats.totals.kv_bytes_received);
    response->set_handoffs(stats.totals.num_handoffs);
    response->set_fallbacks(stats.totals.fallbacks.total());
    response->set_preemptions(stats.num_preemptions);
    response->set_evictions(stats.pages.num_evictions);
  }

  const RoleContext context_;
  const std::shared_ptr<const PromptEncoder> encoder_;
  const std::vector<Address> prefill_workers_;
  RemotePrefill remote_;
  const Generator generator_;
  const openai::Api api_;
  std::unique_ptr<Sessions> sessions_;
  std::optional<SessionFleet> fleet_;
  std::unique_ptr<grpc::Service> session_service_;
  std::unique_ptr<grpc::Service> peer_service_;
  // Last, since their tasks use all of the above.
  WorkQueue text_work_;
  WorkQueue session_work_;
  WorkQueue interactions_;
};

}  // namespace

RoleFactory DecodeRoleFactory(std::shared_ptr<const PromptEncoder> encoder,
                              RemotePrefillOptions remote, SessionOptions sessions,
                              std::vector<Address> peers, GenerationDefaults defaults) {
  return [encoder = std::move(encoder), remote = std::move(remote), sessions = std::move(sessions),
          peers = std::move(peers), defaults = std::move(defaults)](
             const RoleContext& context) -> absl::StatusOr<std::unique_ptr<Role>> {
    auto role = std::make_unique<DecodeRole>(context, *encoder, remote, defaults);
    KVRELAY_RETURN_IF_ERROR(role->OpenSessions(sessions, peers));
    return role;
  };
}

}  // namespace kvrelay
