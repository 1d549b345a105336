#include "decode_service/decode_role.h"

#include "common/base/status.h"
#include "common/base/version.h"
#include "common/engine/validate.h"
#include "common/rpc/convert.h"
#include "common/text/utf8.h"
#include "decode_service/generate_call.h"
#include "kvrelay/v1/inference.grpc.pb.h"

namespace kvrelay {
namespace {

using Context = grpc::CallbackServerContext;

constexpr int kTextThreads = 4;
constexpr int kMaxDetokenizeTokens = 1 << 20;

grpc::ServerUnaryReactor* Reply(Context* context, const absl::Status& status = absl::OkStatus()) {
  grpc::ServerUnaryReactor* const reactor = context->DefaultReactor();
  reactor->Finish(ToGrpc(status));
  return reactor;
}

class DecodeRole final : public Role, private v1::InferenceService::CallbackService {
 public:
  DecodeRole(const RoleContext& context, std::shared_ptr<const PromptEncoder> encoder,
             const RemotePrefillOptions& remote)
      : context_(context),
        encoder_(std::move(encoder)),
        prefill_workers_(remote.workers),
        remote_(remote, context),
        generator_(context.engine, encoder_->tokenizer(),
                   remote.workers.empty() ? nullptr : &remote_),
        text_work_(kTextThreads, context.options.engine.max_jobs) {}

  grpc::Service& service() override { return *this; }
  std::string service_name() const override { return v1::InferenceService::service_full_name(); }

  std::vector<Counter> Counters(const EngineStats& stats) const override {
    const EngineTotals& totals = stats.totals;
    return {
        {"generated_tokens", "Tokens sampled.", totals.num_generated_tokens},
        {"remote_tokens", "Prompt tokens whose KV a prefill worker sent.",
         totals.num_remote_tokens},
        {"kv_bytes_received", "KV payload received.", totals.kv_bytes_received},
        {"handoffs", "Hand-offs begun.", totals.num_handoffs},
        {"fallbacks", "Failed hand-offs whose rest was computed here.", totals.num_fallbacks},
        {"preemptions", "Choices that gave up their pages to older ones.", stats.num_preemptions},
    };
  }

 private:
  grpc::ServerUnaryReactor* Generate(Context*, const v1::GenerateRequest* request,
                                     v1::GenerateResponse* response) override {
    return StartUnaryGenerate({*encoder_, generator_, text_work_}, *request, *response);
  }

  grpc::ServerWriteReactor<v1::GenerateStreamResponse>* GenerateStream(
      Context*, const v1::GenerateRequest* request) override {
    return StartStreamingGenerate({*encoder_, generator_, text_work_}, *request);
  }

  grpc::ServerUnaryReactor* Tokenize(Context* context, const v1::TokenizeRequest* request,
                                     v1::TokenizeResponse* response) override {
    return ReplyAfter(context, [this, request, response]() -> absl::Status {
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
    return ReplyAfter(context, [this, request, response]() -> absl::Status {
      const Tokenizer& tokenizer = encoder_->tokenizer();
      const std::span<const Token> tokens = AsSpan(request->token_ids());
      if (tokens.size() > kMaxDetokenizeTokens) {
        return InvalidArgument("token_ids holds ", tokens.size(), " ids, and the limit is ",
                               kMaxDetokenizeTokens);
      }
      const int vocab_size = std::max(context_.engine.limits().vocab_size, tokenizer.vocab_size());
      KVRELAY_RETURN_IF_ERROR(ValidateTokens("token_ids", tokens, vocab_size));
      response->set_text(tokenizer.Decode(tokens, request->skip_special_tokens()));
      return absl::OkStatus();
    });
  }

  grpc::ServerUnaryReactor* GetModelInfo(Context* context, const v1::GetModelInfoRequest*,
                                         v1::GetModelInfoResponse* response) override {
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
    for (const Token token : generator_.eos_tokens()) response->add_eos_token_ids(token);
    response->set_has_chat_template(encoder_->has_chat_template());
    *response->mutable_fingerprint() = ToProto(model.fingerprint);
    response->set_kv_dtype(ToProto(context_.options.kv_dtype));
    response->set_numerics_id(context_.numerics_id);
    response->set_version(Version());
    response->set_num_threads(context_.options.num_threads);
    for (const Address& worker : prefill_workers_) response->add_prefill_workers(worker.ToString());
    return Reply(context);
  }

  grpc::ServerUnaryReactor* GetCacheStats(Context* context, const v1::GetCacheStatsRequest*,
                                          v1::GetCacheStatsResponse* response) override {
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
    response->set_fallbacks(stats.totals.num_fallbacks);
    response->set_preemptions(stats.num_preemptions);
    response->set_evictions(stats.pages.num_evictions);
    return Reply(context);
  }

  // Replies with the result of `work`, which runs off gRPC's threads.
  template <typename Work>
  grpc::ServerUnaryReactor* ReplyAfter(Context* context, Work work) {
    grpc::ServerUnaryReactor* const reactor = context->DefaultReactor();
    if (!text_work_.Submit([reactor, work] { reactor->Finish(ToGrpc(work())); })) {
      reactor->Finish(ToGrpc(TextQueueFull()));
    }
    return reactor;
  }

  const RoleContext context_;
  const std::shared_ptr<const PromptEncoder> encoder_;
  const std::vector<Address> prefill_workers_;
  RemotePrefill remote_;
  const Generator generator_;
  WorkQueue text_work_;  // last, since its tasks use all of the above
};

}  // namespace

RoleFactory DecodeRoleFactory(std::shared_ptr<const PromptEncoder> encoder,
                              RemotePrefillOptions remote) {
  return [encoder = std::move(encoder), remote = std::move(remote)](const RoleContext& context) {
    return std::make_unique<DecodeRole>(context, encoder, remote);
  };
}

}  // namespace kvrelay
