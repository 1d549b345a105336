#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <grpcpp/channel.h>

#include <stop_token>

#include "bench/load/target.h"
#include "client/client.h"
#include "common/base/status.h"
#include "common/rpc/grpc_setup.h"
#include "kvrelay/v1/inference.grpc.pb.h"

namespace kvrelay::load {
namespace {

using Stub = v1::InferenceService::Stub;

v1::GenerateRequest RequestOf(const Call& call) {
  v1::GenerateRequest request;
  request.set_text(call.text);
  for (const Message& message : call.messages) {
    v1::ChatMessage& added = *request.mutable_chat()->add_messages();
    added.set_role(message.role);
    added.set_content(message.content);
  }
  request.set_n(call.num_choices);
  request.mutable_sampling()->set_temperature(call.temperature());
  request.mutable_sampling()->set_seed(call.seed);
  request.mutable_stopping()->set_max_tokens(call.max_tokens);
  request.mutable_stopping()->set_ignore_eos(call.ignores_eos);
  return request;
}

// Deletes itself.
class Stream final : public grpc::ClientReadReactor<v1::GenerateStreamResponse> {
 public:
  Stream(Stub& stub, Call& call, Duration timeout, const std::stop_token& cancel)
      : call_(call),
        request_(RequestOf(call)),
        on_cancel_(cancel, [this] { context_.TryCancel(); }) {
    context_.set_deadline(std::chrono::system_clock::now() + timeout);
    stub.async()->GenerateStream(&context_, &request_, this);
    StartRead(&piece_);
    call.NoteSent();
  }

 private:
  void OnReadDone(bool ok) override {
    if (!ok) return;
    for (const v1::Choice& choice : piece_.choices()) {
      call_.NoteTokens(choice.index(), choice.token_ids_size(), choice.text(),
                       choice.finish_reason() != v1::FINISH_REASON_UNSPECIFIED);
    }
    Record& record = call_.record;
    const v1::Usage& usage = piece_.usage();
    record.num_prompt_tokens = usage.prompt_tokens();
    record.num_output_tokens = usage.completion_tokens();
    record.num_cached_tokens = usage.cached_tokens();
    record.num_remote_tokens = usage.remote_tokens();
    record.kv_bytes = usage.kv_bytes_received();
    record.fell_back = !usage.fallback().empty();
    record.split = {piece_.timing().queue_ms(), piece_.timing().prefill_ms(),
                    piece_.timing().transfer_ms()};
    StartRead(&piece_);
  }

  void OnDone(const grpc::Status& status) override {
    Call& call = call_;
    const auto code = static_cast<absl::StatusCode>(status.error_code());
    if (!status.ok()) {
      call.Fail(code == absl::StatusCode::kDeadlineExceeded
                    ? "timeout"
                    : absl::AsciiStrToLower(absl::StatusCodeToString(code)),
                status.error_message());
    }
    delete this;
    call.End();
  }

  Call& call_;
  const v1::GenerateRequest request_;
  grpc::ClientContext context_;
  v1::GenerateStreamResponse piece_;
  const std::stop_callback<std::function<void()>> on_cancel_;
};

// Takes its workers in turn.
class GrpcTarget final : public Target {
 public:
  GrpcTarget(std::vector<std::unique_ptr<Stub>> stubs, Duration timeout)
      : stubs_(std::move(stubs)), timeout_(timeout) {}

  void Start(Call& call) override {
    (new Stream(*stubs_[num_started_++ % stubs_.size()], call, timeout_, cancel_.get_token()))
        ->StartCall();
  }
  void CancelAll() override { cancel_.request_stop(); }

 private:
  const std::vector<std::unique_ptr<Stub>> stubs_;
  const Duration timeout_;
  size_t num_started_ = 0;
  std::stop_source cancel_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Target>> ConnectOverGrpc(const Options& options) {
  std::vector<std::unique_ptr<Stub>> stubs;
  for (const absl::string_view item : absl::StrSplit(options.target, ',')) {
    const std::string target(absl::StripAsciiWhitespace(item));
    KVRELAY_ASSIGN_OR_RETURN(const Client client, Client::Connect(target));
    KVRELAY_RETURN_IF_ERROR(client.GetModelInfo().status());
    KVRELAY_ASSIGN_OR_RETURN(const Address address, ParseAddress(target));
    stubs.push_back(v1::InferenceService::NewStub(ConnectToWorker(address)));
  }
  return std::make_unique<GrpcTarget>(std::move(stubs), options.timeout);
}

}  // namespace kvrelay::load
