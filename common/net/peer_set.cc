#include "common/net/peer_set.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <algorithm>
#include <future>

#include "common/base/log.h"
#include "grpc/health/v1/health.pb.h"

namespace kvrelay {
namespace {

constexpr Duration kProbePeriod = std::chrono::milliseconds(500);
constexpr Duration kProbeTimeout = std::chrono::seconds(2);
constexpr int kMaxDoublings = 5;

PeerSet::Link LinkOf(grpc::Channel& channel) {
  const grpc_connectivity_state state = channel.GetState(/*try_to_connect=*/true);
  if (state == GRPC_CHANNEL_READY) return PeerSet::Link::kConnected;
  return state == GRPC_CHANNEL_TRANSIENT_FAILURE ? PeerSet::Link::kFailed : PeerSet::Link::kPending;
}

void LogChange(const std::string& kind, const std::string& address, const std::string& change) {
  if (!kind.empty()) LogInfo(kind, " ", address, " ", change);
}

bool IsServing(std::shared_ptr<grpc::Channel> channel, const std::stop_token& stop) {
  using Request = grpc::health::v1::HealthCheckRequest;
  using Response = grpc::health::v1::HealthCheckResponse;
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kProbeTimeout);
  const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
  const std::string method = "/grpc.health.v1.Health/Check";
  const Request request;
  Response response;
  const auto answered = std::make_shared<std::promise<bool>>();
  grpc::TemplatedGenericStub<Request, Response> stub(std::move(channel));
  stub.UnaryCall(&context, method, {}, &request, &response,
                 [answered](const grpc::Status& status) { answered->set_value(status.ok()); });
  return answered->get_future().get() && response.status() == Response::SERVING;
}

}  // namespace

PeerSet::PeerSet(std::string kind, std::vector<Address> names, Credentials credentials,
                 Duration period)
    : kind_(std::move(kind)),
      names_(std::move(names)),
      credentials_(std::move(credentials)),
      period_(period),
      resolved_(names_.size()) {
  if (names_.empty()) return;
  Refresh();
  for (const Address& name : empty_names_) {
    if (!kind_.empty()) LogWarning(name.host, " names no ", kind_, " yet");
  }
  thread_ = std::jthread([this](const std::stop_token& stop) { RefreshAndProbe(stop); });
}

void PeerSet::Refresh() {
  const TimePoint asked_at = Clock::now();
  const std::lock_guard resolving(resolving_);
  if (resolved_at_ > asked_at) return;  // A look-up that began meanwhile is fresh enough.
  resolved_at_ = Clock::now();
  std::map<std::string, Entry> next;
  std::vector<Address> empty_names;
  for (size_t i = 0; i < names_.size(); ++i) {
    // While DNS is down, the workers are probably still there.
    resolved_[i] = Resolve(names_[i]).value_or(resolved_[i]);
    if (resolved_[i].empty()) empty_names.push_back(names_[i]);
    for (const Address& address : resolved_[i])
      next[address.ToString()] = {address, names_[i].host};
  }

  const std::lock_guard lock(mutex_);
  for (auto& [address, entry] : next) {
    if (auto known = entries_.extract(address)) {
      entry = std::move(known.mapped());
      continue;
    }
    entry.channel = ConnectToWorker(entry.address, credentials_, entry.host);
    if (entry.host != entry.address.host) LogChange(kind_, address, Cat("has joined ", entry.host));
  }
  for (const auto& [address, entry] : entries_)
    LogChange(kind_, address, Cat("has left ", entry.host));
  entries_ = std::move(next);
  empty_names_ = std::move(empty_names);
}

std::vector<Address> PeerSet::empty_names() const {
  const std::lock_guard lock(mutex_);
  return empty_names_;
}

std::vector<PeerSet::Member> PeerSet::members() const {
  const std::lock_guard lock(mutex_);
  std::vector<Member> members;
  for (const auto& [address, entry] : entries_) {
    members.push_back({address, LinkOf(*entry.channel), entry.failure, entry.fails_slowly});
  }
  return members;
}

std::shared_ptr<grpc::Channel> PeerSet::ChannelTo(const std::string& address, int lane) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(address);
  if (found == entries_.end()) return nullptr;
  Entry& entry = found->second;
  std::shared_ptr<grpc::Channel>& channel = lane == 0 ? entry.channel : entry.other_lanes[lane];
  if (!channel || LinkOf(*channel) == Link::kFailed)
    channel = ConnectToWorker(entry.address, credentials_, entry.host);
  return channel;
}

void PeerSet::SetAside(const std::string& address, absl::Status failure, bool was_slow) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(address);
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  // Calls that were open together fail together, so only the first failure counts.
  if (entry.failure.ok()) {
    entry.next_probe =
        Clock::now() + kProbePeriod * (1 << std::min(entry.num_failures++, kMaxDoublings));
    // Behind a balancer's one address, a new connection may reach another worker.
    entry.channel = ConnectToWorker(entry.address, credentials_, entry.host);
    changed_.notify_one();
  }
  entry.failure = std::move(failure);
  entry.fails_slowly |= was_slow;
}

void PeerSet::NoteSuccess(const std::string& address) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(address);
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  entry = {entry.address, entry.host, entry.channel, entry.other_lanes};
}

void PeerSet::RefreshAndProbe(const std::stop_token& stop) {
  for (TimePoint next_refresh = Clock::now() + period_; !stop.stop_requested();) {
    std::unique_lock lock(mutex_);
    std::string address;
    const auto next_task = [&] {
      TimePoint due = next_refresh;
      address.clear();
      for (const auto& [each, entry] : entries_) {
        if (entry.next_probe < due) std::tie(address, due) = std::pair(each, entry.next_probe);
      }
      return due;
    };
    const TimePoint due = next_task();
    if (changed_.wait_until(lock, stop, due, [&] { return next_task() != due; }) ||
        stop.stop_requested())
      continue;
    lock.unlock();
    if (!address.empty()) {
      Probe(address, stop);
      continue;
    }
    Refresh();
    next_refresh = Clock::now() + period_;
  }
}

void PeerSet::Probe(const std::string& address, const std::stop_token& stop) {
  const std::shared_ptr<grpc::Channel> channel = ChannelTo(address);
  const bool is_back = channel && IsServing(channel, stop);
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(address);
  if (found == entries_.end() || found->second.failure.ok()) return;
  Entry& entry = found->second;
  entry.next_probe = Clock::now() + kProbePeriod;
  if (!is_back) return;
  LogChange(kind_, address, "is back");
  entry = {.address = entry.address,
           .host = entry.host,
           .channel = entry.channel,
           .num_failures = entry.num_failures};
}

}  // namespace kvrelay
