#include "client/connection.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <thread>

#include "client/resumption.h"
#include "common/base/random.h"
#include "kvrelay/v1/inference.grpc.pb.h"

namespace kvrelay {
namespace {

using WallClock = std::chrono::system_clock;

// A try that ran this long was probably under way, even if it had nothing to show yet.
constexpr std::chrono::seconds kLongTry(1);
constexpr int kMaxLongTries = 3;
// The most connections and time that a transfer spends on finding its worker behind a balancer.
constexpr size_t kMaxDials = 64;
constexpr std::chrono::seconds kMaxDialTime(10);

absl::StatusOr<std::vector<Address>> ParseTargets(std::string_view list) {
  absl::StatusOr<std::vector<Address>> targets = ParseAddressList(std::string(list));
  if (targets.ok() && !targets->empty() && std::ranges::count(*targets, 0, &Address::port) == 0)
    return targets;
  return InvalidArgument("the target \"", list,
                         "\" is not HOST:PORT, such as 127.0.0.1:7100, or a comma list of them");
}

// Unlike Channel::WaitForConnected(), gives up at the first refusal.
bool Connects(grpc::Channel& channel, WallClock::time_point deadline) {
  while (true) {
    const grpc_connectivity_state state = channel.GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY) return true;
    if (state == GRPC_CHANNEL_TRANSIENT_FAILURE) return false;
    if (!channel.WaitForStateChange(state, deadline)) return false;
  }
}

// Reports a call whose connection closed on its last try as UNAVAILABLE.
grpc::Status AsUnavailable(const grpc::Status& status) {
  if (status.error_code() != grpc::CANCELLED && status.error_code() != grpc::UNKNOWN) return status;
  return {grpc::UNAVAILABLE, "the worker broke the call off: " + status.error_message()};
}

}  // namespace

absl::StatusOr<Credentials> CredentialsOf(const ClientOptions& options) {
  Credentials credentials{.peer_name = options.tls_peer_name};
  if (!std::ranges::all_of(options.api_key, absl::ascii_isgraph))
    return InvalidArgument("an API key is printable ASCII, without spaces");
  if (!options.api_key.empty()) credentials.key = [key = options.api_key] { return key; };
  if (options.tls ||
      !(options.tls_ca + options.tls_cert + options.tls_key + options.tls_peer_name).empty()) {
    KVRELAY_ASSIGN_OR_RETURN(credentials.tls,
                             OpenTls({options.tls_cert, options.tls_key, options.tls_ca}));
  }
  return credentials;
}

absl::StatusOr<std::shared_ptr<Client::Connection>> Client::Connection::Open(
    std::string_view targets, const ClientOptions& options) {
  auto connection = std::make_shared<Connection>();
  connection->options_ = options;
  KVRELAY_ASSIGN_OR_RETURN(connection->targets_, ParseTargets(targets));
  KVRELAY_ASSIGN_OR_RETURN(connection->credentials_, CredentialsOf(options));
  if (connection->FailOver(nullptr, WallClock::time_point::max())) return connection;
  std::string names;
  for (const Address& target : connection->targets_)
    names += Cat(names.empty() ? "" : " or ", target.ToString());
  return Error(absl::StatusCode::kUnavailable, "no worker answers gRPC at ", names,
               connection->credentials_.tls
                   ? " over TLS; check the address, and the certificates of both sides"
                   : "; check the address and whether it needs --tls, or start one with `kvrelay "
                     "up --model MODEL`");
}

std::shared_ptr<const Client::Connection::Link> Client::Connection::link() const {
  const std::lock_guard lock(mutex_);
  return link_;
}

bool Client::Connection::FailOver(const Link* failed, WallClock::time_point deadline) {
  const std::unique_lock failing_over(failing_over_, options_.connect_timeout);
  if (!failing_over) return false;
  if (link().get() != failed) return true;
  // Each address, after the target that it belongs to.
  std::vector<std::pair<Address, Address>> candidates;
  for (const Address& target : targets_) {
    for (const Address& address : Resolve(target).value_or(std::vector<Address>()))
      candidates.emplace_back(target, address);
  }
  const auto last = std::ranges::find_if(candidates, [&](const auto& each) {
    return failed && each.second.ToString() == failed->address.ToString();
  });
  if (last != candidates.end()) std::rotate(candidates.begin(), last + 1, candidates.end());
  for (const auto& [target, address] : candidates) {
    // The connection is always new, because behind a balancer that may reach another worker.
    const std::shared_ptr<grpc::Channel> channel =
        ConnectToWorker(address, credentials_, target.host);
    if (!Connects(*channel, std::min(deadline, WallClock::now() + options_.connect_timeout)))
      continue;
    const std::lock_guard lock(mutex_);
    link_ = std::make_shared<Link>(Link{target, address, channel});
    return true;
  }
  return false;
}

grpc::Status Client::Connection::AskWorkerId(const std::shared_ptr<grpc::Channel>& channel,
                                             WallClock::time_point deadline,
                                             std::string& id) const {
  grpc::ClientContext context;
  context.set_deadline(deadline);
  credentials_.Present(context);
  v1::GetModelInfoResponse unused;
  grpc::Status status = v1::InferenceService::Stub(channel).GetModelInfo(&context, {}, &unused);
  const auto& trailers = context.GetServerTrailingMetadata();
  if (const auto found = trailers.find(kWorkerIdTrailer); found != trailers.end())
    id.assign(found->second.begin(), found->second.end());
  return status;
}

grpc::Status Client::Connection::DialForTransfer(const Link& shared, WallClock::time_point deadline,
                                                 std::shared_ptr<grpc::Channel>& channel) const {
  std::string wanted;
  if (grpc::Status status = AskWorkerId(shared.channel, deadline, wanted); !status.ok())
    return status;
  const WallClock::time_point give_up = std::min(deadline, WallClock::now() + kMaxDialTime);
  // Misses stay open meanwhile, or a least-connections balancer would repeat its choice.
  std::vector<std::shared_ptr<grpc::Channel>> dialled;
  while (dialled.size() < kMaxDials && WallClock::now() < give_up) {
    dialled.push_back(
        ConnectToWorker(shared.address, credentials_, shared.name.host, Traffic::kFiles));
    if (std::string id; AskWorkerId(dialled.back(), give_up, id).ok() && id == wanted) {
      channel = dialled.back();
      break;
    }
  }
  return grpc::Status::OK;
}

absl::Status Client::Connection::CallWithRetries(absl::FunctionRef<grpc::Status(Attempt&)> call,
                                                 Traffic traffic, const std::stop_token& cancel) {
  const WallClock::time_point deadline =
      options_.timeout ? WallClock::now() + *options_.timeout : WallClock::time_point::max();
  const std::string idempotency_key = RandomId();
  RetrySchedule retries(options_.retry_timeout, deadline);
  int num_long_tries = 0;
  std::shared_ptr<const Link> used = link();
  for (bool is_retry = false;; is_retry = true) {
    Attempt attempt{used->channel};
    attempt.is_retry = is_retry;
    attempt.context.set_deadline(deadline);
    attempt.context.AddMetadata(kIdempotencyKey, idempotency_key);
    credentials_.Present(attempt.context);
    const std::stop_callback on_cancel(cancel, [&] { attempt.context.TryCancel(); });
    const WallClock::time_point start = WallClock::now();
    grpc::Status status;
    if (traffic == Traffic::kFiles) status = DialForTransfer(*used, deadline, attempt.channel);
    if (status.ok()) status = call(attempt);
    KVRELAY_RETURN_IF_ERROR(attempt.abandoned);
    if (!status.ok() && cancel.stop_requested()) return CancelledByCaller();
    if (attempt.is_final || !IsWorthRetrying(status, attempt.context, is_retry))
      return Explain(status, *used);

    if (attempt.has_progressed ||
        (is_retry && WallClock::now() - start > kLongTry && ++num_long_tries <= kMaxLongTries)) {
      retries.NoteProgress();
    }
    do {
      const std::optional<WallClock::time_point> next = retries.NextTry(WallClock::now());
      if (!next) return Explain(AsUnavailable(status), *used);
      std::this_thread::sleep_until(*next);
      if (cancel.stop_requested()) return CancelledByCaller();
    } while (!FailOver(used.get(), deadline));
    used = link();
  }
}

absl::Status Client::Connection::Explain(const grpc::Status& status, const Link& link) const {
  // The two libraries number their codes alike.
  const auto code = static_cast<absl::StatusCode>(status.error_code());
  const std::string message = status.error_message(), target = link.name.ToString();
  if (code == absl::StatusCode::kUnavailable) return Error(code, target, ": ", message);
  if (code == absl::StatusCode::kUnimplemented && message.empty()) {
    return Error(code, target, " is not a decode worker; is it the prefill worker's port?");
  }
  if (code == absl::StatusCode::kDeadlineExceeded && options_.timeout) {
    return Error(code, target, " did not finish within the timeout of ",
                 options_.timeout->count() / 1e3, " s: ", message);
  }
  return Error(code, message);
}

}  // namespace kvrelay
