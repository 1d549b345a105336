// The client's connection to its workers, and the retry loop that every call goes through.
#pragma once

#include <absl/functional/function_ref.h>
#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/client.h"
#include "common/base/status.h"
#include "common/net/grpc_setup.h"

namespace kvrelay {

absl::StatusOr<Credentials> CredentialsOf(const ClientOptions& options);

inline absl::Status CancelledByCaller() { return absl::CancelledError("cancelled by the caller"); }

// One try of a call, on one worker.
struct Attempt {
  std::shared_ptr<grpc::Channel> channel;
  grpc::ClientContext context;
  bool is_retry = false;
  bool has_progressed = false;
  bool is_final = false;   // Set when the call must not be retried, however it ends.
  absl::Status abandoned;  // The caller's own error, for which it cancelled the call.

  // Passes each message of a stream to `take`. If that fails, the call is cancelled, and the error
  // goes to `abandoned`.
  template <typename Message, typename Stream, typename Take>
  grpc::Status ReadAll(Stream& stream, Take take) {
    for (Message message; stream.Read(&message);) {
      if (!abandoned.ok()) continue;
      abandoned = take(message);
      if (!abandoned.ok()) context.TryCancel();
    }
    return stream.Finish();
  }
};

// The channel that a client's calls share, which moves to another target after a failure.
// Thread-safe.
class Client::Connection {
 public:
  static absl::StatusOr<std::shared_ptr<Connection>> Open(std::string_view targets,
                                                          const ClientOptions& options);

  std::string target() const { return link()->name.ToString(); }

  // Retries a call until it has an outcome that is the request's own, or until it has made no
  // progress for the retry timeout. With Traffic::kFiles, each try gets a connection of its own.
  absl::Status CallWithRetries(absl::FunctionRef<grpc::Status(Attempt&)> call,
                               Traffic traffic = Traffic::kCalls,
                               const std::stop_token& cancel = {});

  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request, const std::stop_token& cancel = {}) {
    Response response;
    const auto call = [&](Attempt& attempt) {
      return (Stub(attempt.channel).*method)(&attempt.context, request, &response);
    };
    KVRELAY_RETURN_IF_ERROR(CallWithRetries(call, Traffic::kCalls, cancel));
    return response;
  }

 private:
  struct Link {
    Address name;  // The target as the user gave it.
    Address address;
    std::shared_ptr<grpc::Channel> channel;
  };

  std::shared_ptr<const Link> link() const;
  // Connects to the first address after that of `failed` that answers, unless another thread has
  // already done so. `failed` is null for the first connection. Returns false if no address
  // answers.
  bool FailOver(const Link* failed, std::chrono::system_clock::time_point deadline);
  // Asks the worker behind `channel` for the id of its process.
  grpc::Status AskWorkerId(const std::shared_ptr<grpc::Channel>& channel,
                           std::chrono::system_clock::time_point deadline, std::string& id) const;
  // Replaces `channel`, which is that of `shared`, by a separate connection to the same worker, so
  // that a file holds up neither the other calls nor their keepalive pings. Leaves it unchanged if
  // a balancer keeps choosing other workers. Fails if the shared connection does.
  grpc::Status DialForTransfer(const Link& shared, std::chrono::system_clock::time_point deadline,
                               std::shared_ptr<grpc::Channel>& channel) const;
  absl::Status Explain(const grpc::Status& status, const Link& link) const;

  std::vector<Address> targets_;
  ClientOptions options_;
  Credentials credentials_;
  std::timed_mutex failing_over_;
  mutable std::mutex mutex_;  // Guards `link_`.
  std::shared_ptr<const Link> link_;
};

}  // namespace kvrelay
