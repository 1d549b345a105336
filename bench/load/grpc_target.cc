#include <absl/strings/ascii.h>
#include <grpcpp/alarm.h>
#include <grpcpp/channel.h>

#include <atomic>
#include <mutex>
#include <stop_token>

#include "bench/load/headline.h"
#include "bench/load/target.h"
#include "client/connection.h"
#include "client/resumption.h"
#include "common/base/status.h"
#include "common/net/client_reactor.h"
#include "common/net/peer_set.h"
#include "kvrelay/v1/inference.grpc.pb.h"

namespace kvrelay::load {
namespace {

using WallClock = std::chrono::system_clock;

constexpr std::chrono::seconds kResolvePeriod(1);

v1::GenerateRequest RequestOf(const Call& call) {
  v1::GenerateRequest request;
  request.set_text(call.text);
  for (const Message& message : call.messages) {
    v1::ChatMessage& added = *request.mutable_chat()->add_messages();
    added.set_role(message.role);
    added.set_content(message.content);
  }
  request.set_n(call.num_choices);
  v1::Sampling& sampling = *request.mutable_sampling();
  sampling.set_temperature(call.temperature);
  sampling.set_seed(call.seed);
  if (call.ignores_eos) {
    sampling.set_top_p(1);
    sampling.set_top_k(0);
    sampling.set_min_p(0);
    sampling.set_repetition_penalty(1);
  }
  request.mutable_stopping()->set_max_tokens(call.max_tokens);
  request.mutable_stopping()->set_ignore_eos(call.ignores_eos);
  return request;
}

void NotePiece(const v1::GenerateStreamResponse& piece, Call& call) {
  for (const v1::Choice& choice : piece.choices()) {
    call.NoteTokens(choice.index(), choice.token_ids_size(), choice.text(),
                    choice.finish_reason() != v1::FINISH_REASON_UNSPECIFIED);
  }
  Record& record = call.record;
  const v1::Usage& usage = piece.usage();
  record.num_prompt_tokens = usage.prompt_tokens();
  record.num_output_tokens = usage.completion_tokens();
  record.num_cached_tokens = usage.cached_tokens();
  record.num_remote_tokens = usage.remote_tokens();
  record.num_accepted_drafts = usage.accepted_draft_tokens();
  record.kv_bytes = usage.kv_bytes_received();
  record.fell_back = !usage.fallback().empty();
  record.split = {piece.timing().queue_ms(), piece.timing().prefill_ms(),
                  piece.timing().transfer_ms()};
}

// One call, which takes several streams if it has to resume.
struct Request {
  Call& call;
  Resumption resumption;
  RetrySchedule retries;
  std::unique_ptr<grpc::Alarm> pause;
};

// Sends calls to its workers in turn. When a worker goes, its streams resume on the others, as the
// clients' do.
class GrpcTarget final : public Target {
 public:
  GrpcTarget(std::vector<Address> names, Credentials credentials, Duration timeout,
             ServerDescription description)
      : Target(std::move(description)),
        workers_("decode worker", std::move(names), std::move(credentials), kResolvePeriod),
        timeout_(timeout) {}

  void Start(Call& call) override {
    call.NoteSent();
    Send(std::make_unique<Request>(
        Request{call, Resumption(RequestOf(call)),
                RetrySchedule(ClientOptions().retry_timeout, WallClock::now() + timeout_)}));
  }
  void CancelAll() override { cancel_.request_stop(); }

 private:
  class Stream;

  void Send(std::unique_ptr<Request> request);
  void Conclude(std::unique_ptr<Request> request, const grpc::Status& status,
                bool is_worth_retrying);

  // Keeps one channel alive until the end. gRPC stops its callback threads when the last channel
  // that has used them is destroyed, and crashes if that happens on one of those threads.
  std::shared_ptr<grpc::Channel> first_channel_;
  std::once_flag has_first_channel_;
  PeerSet workers_;
  const Duration timeout_;
  std::atomic<size_t> num_started_ = 0;
  std::stop_source cancel_;
};

// One try of a call. It deletes itself when done.
class GrpcTarget::Stream final
    : public ClientReactor<grpc::ClientReadReactor<v1::GenerateStreamResponse>> {
 public:
  Stream(GrpcTarget& target, std::string worker, const std::shared_ptr<grpc::Channel>& channel,
         std::unique_ptr<Request> request)
      : target_(target),
        worker_(std::move(worker)),
        request_(std::move(request)),
        on_cancel_(target.cancel_.get_token(), [this] { context_.TryCancel(); }) {
    context_.set_deadline(request_->retries.deadline());
    target.workers_.credentials().Present(context_);
    v1::InferenceService::Stub(channel).async()->GenerateStream(
        &context_, &request_->resumption.request(), this);
    StartRead(&piece_);
  }

 private:
  void OnReadDone(bool ok) override {
    if (!ok) return;
    NotePiece(piece_, request_->call);
    request_->resumption.Add(piece_);
    request_->retries.NoteProgress();
    StartRead(&piece_);
  }

  void OnDone(const grpc::Status& status) override {
    // A refusal for overload is a result of the test, so it is never retried.
    const bool has_gone = IsWorthRetrying(status, context_, /*is_retry=*/false);
    if (has_gone)
      target_.workers_.SetAside(worker_, absl::UnavailableError(status.error_message()));
    GrpcTarget& target = target_;
    std::unique_ptr<Request> request = std::move(request_);
    delete this;
    target.Conclude(std::move(request), status, has_gone);
  }

  GrpcTarget& target_;
  const std::string worker_;
  std::unique_ptr<Request> request_;
  grpc::ClientContext context_;
  v1::GenerateStreamResponse piece_;
  const std::stop_callback<std::function<void()>> on_cancel_;
};

void GrpcTarget::Send(std::unique_ptr<Request> request) {
  std::vector<PeerSet::Member> members = workers_.members();
  const auto is_down = [](const PeerSet::Member& member) {
    return !member.failure.ok() || member.link == PeerSet::Link::kFailed;
  };
  if (!std::ranges::all_of(members, is_down)) std::erase_if(members, is_down);
  const std::string worker =
      members.empty() ? "" : members[num_started_++ % members.size()].address;
  const std::shared_ptr<grpc::Channel> channel = workers_.ChannelTo(worker);
  if (!channel)
    return Conclude(std::move(request), {grpc::UNAVAILABLE, "--target names no worker"},
                    /*is_worth_retrying=*/true);
  std::call_once(has_first_channel_, [&] { first_channel_ = channel; });
  (new Stream(*this, worker, channel, std::move(request)))->StartCall();
}

void GrpcTarget::Conclude(std::unique_ptr<Request> request, const grpc::Status& status,
                          bool is_worth_retrying) {
  const std::optional<WallClock::time_point> next = request->retries.NextTry(WallClock::now());
  if (is_worth_retrying && !cancel_.stop_requested() && next) {
    grpc::Alarm& pause = *(request->pause = std::make_unique<grpc::Alarm>());
    return pause.Set(*next, [this, waiting = request.release()](bool) {
      Send(std::unique_ptr<Request>(waiting));
    });
  }
  const auto code = static_cast<absl::StatusCode>(status.error_code());
  if (!status.ok()) {
    request->call.Fail(code == absl::StatusCode::kDeadlineExceeded
                           ? "timeout"
                           : absl::AsciiStrToLower(absl::StatusCodeToString(code)),
                       status.error_message());
  }
  request->call.End();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Target>> ConnectOverGrpc(const Options& options) {
  KVRELAY_ASSIGN_OR_RETURN(const ClientOptions client_options, ClientOptionsOf(options));
  KVRELAY_ASSIGN_OR_RETURN(std::vector<Address> names, ParseAddressList(options.target));
  if (names.empty()) return InvalidArgument("--target is empty");
  v1::GetModelInfoResponse model;
  for (const Address& name : names) {
    KVRELAY_ASSIGN_OR_RETURN(const Client client, Client::Connect(name.ToString(), client_options));
    KVRELAY_ASSIGN_OR_RETURN(model, client.GetModelInfo());
  }
  std::string devices;
  for (const v1::Placement& part : model.placement()) devices += Cat(part.device(), ", ");
  const ServerDescription description{
      model.model(), Cat(DescribeMachine(options.target), " (a decode worker has ", devices,
                         "--threads ", model.num_threads(), ")")};
  KVRELAY_ASSIGN_OR_RETURN(Credentials credentials, CredentialsOf(client_options));
  return std::make_unique<GrpcTarget>(std::move(names), std::move(credentials), options.timeout,
                                      description);
}

}  // namespace kvrelay::load
