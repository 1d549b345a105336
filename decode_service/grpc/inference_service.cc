#include "decode_service/grpc/inference_service.h"

#include <absl/functional/any_invocable.h>
#include <absl/functional/function_ref.h>

#include <string>
#include <utility>
#include <variant>

#include "common/base/status.h"
#include "common/net/convert.h"
#include "common/net/grpc_setup.h"
#include "common/server/server_call.h"
#include "decode_service/grpc/chat_proto.h"
#include "decode_service/grpc/generate_call.h"
#include "decode_service/grpc/generation_proto.h"
#include "decode_service/grpc/interact_call.h"
#include "decode_service/grpc/worker_info.h"
#include "kvrelay/v1/inference.grpc.pb.h"

namespace kvrelay {
namespace {

class InferenceService final : public v1::InferenceService::CallbackService {
 public:
  InferenceService(Serving& serving, WorkerList& workers, const RoleContext& context,
                   std::vector<Address> prefill_workers)
      : serving_(serving),
        workers_(workers),
        context_(context),
        prefill_workers_(std::move(prefill_workers)) {}

 private:
  using Context = grpc::CallbackServerContext;

  // Answers with the result of `work`, which runs on `threads`.
  grpc::ServerUnaryReactor* ReplyFrom(WorkQueue& threads, Context* call,
                                      absl::AnyInvocable<absl::Status()> work) const {
    return ReplyAfter(context_.gate, CallGate::kClient, *call, threads,
                      [work = std::move(work)](auto&&...) mutable { return work(); });
  }

  // Answers at once with what `fill` has written.
  grpc::ServerUnaryReactor* ReplyAtOnce(Context* call, absl::FunctionRef<void()> fill) const {
    const absl::Status status = Admit(context_.gate, CallGate::kClient, *call).status();
    if (status.ok()) fill();
    return ReplyNow(*call, status);
  }

  grpc::ServerUnaryReactor* Generate(Context* call, const v1::GenerateRequest* request,
                                     v1::GenerateResponse* response) override {
    return StartUnaryGenerate(serving_, context_.gate, *call, *request, *response);
  }

  StreamReactor* GenerateStream(Context* call, const v1::GenerateRequest* request) override {
    return StartStreamingGenerate(serving_, context_.gate, *call, *request);
  }

  InteractReactor* Interact(Context* call) override {
    return StartInteract(serving_, context_.gate, *call, context_.options.stall_timeout);
  }

  grpc::ServerUnaryReactor* Embed(Context* call, const v1::EmbedRequest* request,
                                  v1::EmbedResponse* response) override {
    return ReplyFrom(serving_.session_threads(), call, [=, this]() -> absl::Status {
      std::variant<std::string, std::vector<Token>> input = FromProto(request->token_ids());
      if (request->has_text()) input = request->text();
      KVRELAY_ASSIGN_OR_RETURN(const EmbeddedTokens embedded,
                               serving_.inference().Embed(std::move(input), kMaxMessageBytes));
      response->mutable_token_ids()->Add(embedded.tokens.begin(), embedded.tokens.end());
      v1::Embeddings& embeddings = *response->mutable_embeddings();
      embeddings.set_hidden_size(embedded.rows.hidden_size);
      embeddings.mutable_values()->Add(embedded.rows.values.begin(), embedded.rows.values.end());
      return absl::OkStatus();
    });
  }

  grpc::ServerUnaryReactor* Tokenize(Context* call, const v1::TokenizeRequest* request,
                                     v1::TokenizeResponse* response) override {
    return ReplyFrom(serving_.text_threads(), call, [=, this]() -> absl::Status {
      const PromptEncoder& encoder = *serving_.encoder();
      const bool add_special = !request->has_add_special_tokens() || request->add_special_tokens();
      Prompt prompt = request->text();
      if (request->has_chat()) {
        KVRELAY_ASSIGN_OR_RETURN(prompt, FromProto(request->chat(), /*asks_for_answer=*/true));
      }
      KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> tokens,
                               encoder.Encode(prompt, add_special));
      response->mutable_token_ids()->Add(tokens.begin(), tokens.end());
      return absl::OkStatus();
    });
  }

  grpc::ServerUnaryReactor* Detokenize(Context* call, const v1::DetokenizeRequest* request,
                                       v1::DetokenizeResponse* response) override {
    return ReplyFrom(serving_.text_threads(), call, [=, this]() -> absl::Status {
      KVRELAY_ASSIGN_OR_RETURN(*response->mutable_text(),
                               serving_.encoder()->Decode("token_ids", AsSpan(request->token_ids()),
                                                          context_.engine.limits().vocab_size,
                                                          request->skip_special_tokens()));
      return absl::OkStatus();
    });
  }

  grpc::ServerUnaryReactor* GetModelInfo(Context* call, const v1::GetModelInfoRequest*,
                                         v1::GetModelInfoResponse* response) override {
    return ReplyAtOnce(call,
                       [&] { DescribeModel(context_, serving_, prefill_workers_, *response); });
  }

  grpc::ServerUnaryReactor* GetCacheStats(Context* call, const v1::GetCacheStatsRequest*,
                                          v1::GetCacheStatsResponse* response) override {
    return ReplyAtOnce(call, [&] { DescribeCache(context_.engine, *response); });
  }

  grpc::ServerUnaryReactor* ListWorkers(Context* call, const v1::ListWorkersRequest*,
                                        v1::ListWorkersResponse* response) override {
    return ReplyFrom(serving_.session_threads(), call, [=, this] {
      *response = workers_.Get();
      return absl::OkStatus();
    });
  }

  Serving& serving_;
  WorkerList& workers_;
  const RoleContext context_;
  const std::vector<Address> prefill_workers_;
};

}  // namespace

std::unique_ptr<grpc::Service> CreateInferenceService(Serving& serving, WorkerList& workers,
                                                      const RoleContext& context,
                                                      std::vector<Address> prefill_workers) {
  return std::make_unique<InferenceService>(serving, workers, context, std::move(prefill_workers));
}

}  // namespace kvrelay
