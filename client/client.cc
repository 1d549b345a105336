#include "client/client.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <vector>

#include "common/base/status.h"
#include "kvrelay/v1/inference.grpc.pb.h"

namespace kvrelay {
namespace {

using Stub = v1::InferenceService::Stub;

constexpr int kMaxMessageBytes = 64 << 20;

absl::StatusOr<std::vector<std::string>> ParseTargets(std::string_view list) {
  std::vector<std::string> targets = absl::StrSplit(std::string(list), ',');
  for (std::string& target : targets) {
    absl::StripAsciiWhitespace(&target);
    const size_t colon = target.rfind(':');
    int port = 0;
    if (colon == 0 || colon == std::string::npos || target.find('/') != std::string::npos ||
        !absl::SimpleAtoi(target.substr(colon + 1), &port) || port < 1 || port > 65535) {
      return InvalidArgument("the target \"", target,
                             "\" is not HOST:PORT, such as 127.0.0.1:7100");
    }
  }
  return targets;
}

std::shared_ptr<grpc::Channel> NewChannel(const std::string& target) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetMaxSendMessageSize(kMaxMessageBytes);
  // Otherwise a new channel inherits the back-off of an earlier one that was refused.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // An http_proxy that is set for downloads must not capture traffic to the workers.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments);
}

// Unlike Channel::WaitForConnected(), gives up at the first refusal.
bool Connects(grpc::Channel& channel, std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::system_clock::now() + timeout;
  while (true) {
    const grpc_connectivity_state state = channel.GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY) return true;
    if (state == GRPC_CHANNEL_TRANSIENT_FAILURE) return false;
    if (!channel.WaitForStateChange(state, deadline)) return false;
  }
}

}  // namespace

class Client::Connection {
 public:
  Connection(std::string target, const std::shared_ptr<grpc::Channel>& channel,
             const ClientOptions& options)
      : target_(std::move(target)), stub_(std::make_unique<Stub>(channel)), options_(options) {}

  const std::string& target() const { return target_; }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) const {
    grpc::ClientContext context;
    SetDeadline(context);
    Response response;
    KVRELAY_RETURN_IF_ERROR(Convert((*stub_.*method)(&context, request, &response)));
    return response;
  }

  absl::Status Stream(const v1::GenerateRequest& request, const StreamCallback& on_piece) const {
    grpc::ClientContext context;
    SetDeadline(context);
    const auto reader = stub_->GenerateStream(&context, request);
    bool cancelled = false;
    for (v1::GenerateStreamResponse piece; reader->Read(&piece);) {
      if (cancelled || on_piece(piece)) continue;
      cancelled = true;
      context.TryCancel();
    }
    const grpc::Status status = reader->Finish();
    return cancelled ? absl::CancelledError("cancelled by the caller") : Convert(status);
  }

 private:
  void SetDeadline(grpc::ClientContext& context) const {
    if (!options_.timeout) return;
    context.set_deadline(std::chrono::system_clock::now() + *options_.timeout);
  }

  absl::Status Convert(const grpc::Status& status) const {
    // The two libraries number their codes alike.
    const auto code = static_cast<absl::StatusCode>(status.error_code());
    const std::string message = status.error_message();
    if (code == absl::StatusCode::kUnavailable) return Error(code, target_, ": ", message);
    if (code == absl::StatusCode::kUnimplemented && message.empty()) {
      return Error(code, target_, " is not a decode worker; is it the prefill worker's port?");
    }
    if (code == absl::StatusCode::kDeadlineExceeded && options_.timeout) {
      return Error(code, target_, " did not finish within the timeout of ",
                   options_.timeout->count() / 1e3, " s: ", message);
    }
    return Error(code, message);
  }

  std::string target_;
  std::unique_ptr<Stub> stub_;
  ClientOptions options_;
};

Client::Client(std::shared_ptr<const Connection> connection) : connection_(std::move(connection)) {}

absl::StatusOr<Client> Client::Connect(std::string_view targets, const ClientOptions& options) {
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<std::string> candidates, ParseTargets(targets));
  for (const std::string& target : candidates) {
    const std::shared_ptr<grpc::Channel> channel = NewChannel(target);
    if (Connects(*channel, options.connect_timeout)) {
      return Client(std::make_shared<Connection>(target, channel, options));
    }
  }
  return Error(absl::StatusCode::kUnavailable, "no worker answers gRPC at ",
               absl::StrJoin(candidates, " or "),
               "; check the address, or start one with `kvrelay up --model MODEL`");
}

const std::string& Client::target() const { return connection_->target(); }

absl::StatusOr<v1::GenerateResponse> Client::Generate(const v1::GenerateRequest& request) const {
  return connection_->Call(&Stub::Generate, request);
}

absl::Status Client::GenerateStream(const v1::GenerateRequest& request,
                                    const StreamCallback& on_piece) const {
  return connection_->Stream(request, on_piece);
}

absl::StatusOr<v1::TokenizeResponse> Client::Tokenize(const v1::TokenizeRequest& request) const {
  return connection_->Call(&Stub::Tokenize, request);
}

absl::StatusOr<v1::DetokenizeResponse> Client::Detokenize(
    const v1::DetokenizeRequest& request) const {
  return connection_->Call(&Stub::Detokenize, request);
}

absl::StatusOr<v1::GetModelInfoResponse> Client::GetModelInfo() const {
  return connection_->Call(&Stub::GetModelInfo, v1::GetModelInfoRequest());
}

absl::StatusOr<v1::GetCacheStatsResponse> Client::GetCacheStats() const {
  return connection_->Call(&Stub::GetCacheStats, v1::GetCacheStatsRequest());
}

void MergePiece(const v1::GenerateStreamResponse& piece, v1::GenerateResponse& response) {
  if (!piece.request_id().empty()) response.set_request_id(piece.request_id());
  if (piece.seed() != 0) response.set_seed(piece.seed());
  if (piece.has_usage()) *response.mutable_usage() = piece.usage();
  if (piece.has_timing()) *response.mutable_timing() = piece.timing();

  auto& choices = *response.mutable_choices();
  for (const v1::Choice& gain : piece.choices()) {
    const auto place =
        std::partition_point(choices.begin(), choices.end(),
                             [&](const auto& choice) { return choice.index() < gain.index(); });
    const int position = static_cast<int>(place - choices.begin());
    if (place == choices.end() || place->index() != gain.index()) {
      choices.Add()->set_index(gain.index());
      std::rotate(choices.pointer_begin() + position, choices.pointer_end() - 1,
                  choices.pointer_end());
    }
    v1::Choice& choice = choices[position];
    choice.mutable_text()->append(gain.text());
    choice.mutable_token_ids()->MergeFrom(gain.token_ids());
    choice.mutable_logprobs()->MergeFrom(gain.logprobs());
    if (gain.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) {
      choice.set_finish_reason(gain.finish_reason());
    }
  }
}

}  // namespace kvrelay
