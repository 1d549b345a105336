// What the parts of the client share.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <string>

#include "client/client.h"
#include "common/base/status.h"

namespace kvrelay {

class Client::Connection {
 public:
  Connection(std::string target, std::shared_ptr<grpc::Channel> channel,
             const ClientOptions& options)
      : target_(std::move(target)), channel_(std::move(channel)), options_(options) {}

  const std::string& target() const { return target_; }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) const {
    grpc::ClientContext context;
    SetDeadline(context);
    Response response;
    KVRELAY_RETURN_IF_ERROR(Convert((Stub(channel_).*method)(&context, request, &response)));
    return response;
  }

  // Gives each message of a stream to `take`, whose failure cancels the call and becomes its
  // result.
  template <typename Message, typename Stream, typename Take>
  absl::Status ReadAll(grpc::ClientContext& context, Stream& stream, Take take) const {
    absl::Status taken;
    for (Message message; stream.Read(&message);) {
      if (!taken.ok()) continue;
      taken = take(message);
      if (!taken.ok()) context.TryCancel();
    }
    taken.Update(Convert(stream.Finish()));
    return taken;
  }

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

 private:
  std::string target_;
  std::shared_ptr<grpc::Channel> channel_;
  ClientOptions options_;
};

}  // namespace kvrelay
