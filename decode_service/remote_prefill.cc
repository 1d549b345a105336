#include "decode_service/remote_prefill.h"

#include <grpcpp/channel.h>

#include <algorithm>
#include <tuple>

#include "common/base/log.h"
#include "common/transfer/grpc_transport.h"

namespace kvrelay {

namespace {

// After a failed hand-off, a new connection is tried no sooner than this many times as long as the
// hand-off took: at once after a refusal, and seldom after a long silence.
constexpr int kRedialDelayFactor = 10;

// A peer that refuses quickly has the least in flight, and would otherwise draw the most prompts.
constexpr std::chrono::seconds kSetAsideTime(5);

// Best first.
enum class Link { kConnected, kPending, kFailed };

absl::Status Explain(const absl::Status& status) {
  if (absl::IsUnimplemented(status)) {
    return Error(status.code(), "that address serves gRPC, but no prefill worker; check --prefill");
  }
  return status.message().empty() ? Error(status.code(), status.ToString()) : status;
}

}  // namespace

Flag WireDTypeFlag(std::optional<DType>& target) {
  const auto parse = [](const std::string& text) -> absl::StatusOr<std::optional<DType>> {
    const std::optional<DType> dtype = ParseDType(text);
    if (text == "auto" || (dtype && dtype != DType::kF32)) return dtype;
    return InvalidArgument("\"", text, "\" is not one of auto, f16, bf16, int8");
  };
  return ParsedFlag("wire-dtype", "auto|f16|bf16|int8", target, parse,
                    "A smaller, lossy type for KV in flight (default auto: the smaller cache's)");
}

struct RemotePrefill::Peer {
  Address address;
  std::shared_ptr<grpc::Channel> channel = ConnectToWorker(address);
  int64_t num_tokens_in_flight = 0;
  TimePoint next_redial;
  TimePoint set_aside_until;
  std::string boot_id;

  std::string name() const { return Cat("prefill worker ", address.ToString()); }

  Link LinkState() const {
    const grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY) return Link::kConnected;
    return state == GRPC_CHANNEL_TRANSIENT_FAILURE ? Link::kFailed : Link::kPending;
  }
};

RemotePrefill::RemotePrefill(const RemotePrefillOptions& options, const RoleContext& context)
    : options_(options),
      receiver_options_{.stall_timeout = context.options.stall_timeout,
                        .queue_timeout = options.queue_timeout,
                        .wire_dtype = options.wire_dtype,
                        .links = context.links},
      fingerprint_(context.engine.model_info().fingerprint),
      numerics_id_(context.numerics_id),
      transfers_(context.options.engine.budget.max_batch, context.options.engine.max_jobs) {
  for (const Address& address : options.workers) peers_.push_back({address});
}

RemotePrefill::~RemotePrefill() = default;

void RemotePrefill::Fetch(KvImport import, Done done) {
  const auto finish = std::make_shared<Done>(std::move(done));
  const bool is_running = transfers_.Submit(
      [this, import = std::move(import), finish] { (*finish)(Transfer(import)); });
  if (!is_running) (*finish)({absl::ResourceExhaustedError("no thread is free for a hand-off")});
}

ImportResult RemotePrefill::Transfer(const KvImport& import) {
  const int num_wanted = std::ssize(import.tokens) - import.first_position;
  const TimePoint start = Clock::now();
  const auto [peer, channel] = Claim(num_wanted);
  std::unique_ptr<ReceivingTransport> transport = CallOverGrpc(channel, import.traceparent);
  if (options_.wrap) transport = options_.wrap(std::move(transport));
  const ReceiveResult received = ReceiveKv(import, fingerprint_, *transport, receiver_options_);
  Release(*peer, num_wanted, received);

  ImportResult result = received.import;
  if (!result.status.ok() && !import.stop.stop_requested()) {
    SetAside(*peer, Clock::now() - start);
    result.status = Annotate(Explain(result.status), peer->name());
    LogRequest(LogLevel::kWarning, {import.request_id, import.traceparent},
               Cat("computing ", num_wanted - result.num_tokens, " of ", num_wanted,
                   " tokens here, as the hand-off failed: ", result.status.message()));
  }
  return result;
}

RemotePrefill::Claimed RemotePrefill::Claim(int num_tokens) {
  const std::lock_guard lock(mutex_);
  const TimePoint now = Clock::now();
  Peer& peer = *std::ranges::min_element(peers_, {}, [now](const Peer& p) {
    const Link link = p.LinkState();
    return std::tuple(link == Link::kFailed, now < p.set_aside_until, link, p.num_tokens_in_flight,
                      p.set_aside_until);
  });
  // A channel that has failed refuses calls until gRPC's next retry, although the peer may be back.
  if (peer.LinkState() == Link::kFailed && now >= peer.next_redial) {
    peer.channel = ConnectToWorker(peer.address);
  }
  peer.num_tokens_in_flight += num_tokens;
  return {&peer, peer.channel};
}

void RemotePrefill::SetAside(Peer& peer, Duration wasted) {
  const std::lock_guard lock(mutex_);
  peer.set_aside_until = Clock::now() + kSetAsideTime;
  peer.next_redial = std::max(peer.next_redial, Clock::now() + kRedialDelayFactor * wasted);
}

void RemotePrefill::Release(Peer& peer, int num_tokens, const ReceiveResult& result) {
  const std::lock_guard lock(mutex_);
  peer.num_tokens_in_flight -= num_tokens;
  if (result.boot_id.empty() || result.boot_id == peer.boot_id) return;
  LogInfo(peer.name(), peer.boot_id.empty() ? " is in use" : " has restarted", ", boot id ",
          result.boot_id);
  peer.boot_id = result.boot_id;
  if (result.numerics_id != numerics_id_) {
    LogWarning(peer.name(), " computes as ", result.numerics_id, " and this worker as ",
               numerics_id_, ", so an answer may differ from the one that this worker gives alone");
  }
}

}  // namespace kvrelay
