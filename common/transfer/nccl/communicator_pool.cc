#include "common/transfer/nccl/communicator_pool.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <future>
#include <thread>
#include <utility>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/model/check_cuts.h"

namespace kvrelay {
namespace {

// The longest wait for the lock or a staging buffer. It is far longer than a transfer takes, and
// shorter than setting up a communicator.
constexpr std::chrono::milliseconds kMaxWait(100);
constexpr std::chrono::microseconds kPollInterval(50);
constexpr std::chrono::milliseconds kSlowPollInterval(1);
// Connecting may take this many times --stall-timeout.
constexpr int kConnectingTimeouts = 6;
// An invitation that nobody answers costs a thread and a descriptor until the process ends.
constexpr int kMaxOpenInvitations = 64;
constexpr size_t kMaxLoggedLines = 256;
constexpr size_t kMaxNameBytes = 64;

// Whether text from a peer is safe to use as a key and to write to the log.
bool IsName(const std::string& text) {
  return !text.empty() && text.size() <= kMaxNameBytes && absl::CEscape(text) == text;
}

bool HasDevice(const v1::LinkEnd& end, const std::string& id) {
  return end.device_id() == id || std::ranges::count(end.other_device_ids(), id) > 0;
}

template <typename Result, typename Call>
Result Catching(Call call) {
  try {
    return call();
  } catch (const std::exception& error) {
    return absl::UnavailableError(error.what());
  }
}

// Runs `call` on `thread` and returns its result. `then` runs there afterwards, with that result,
// and is not waited for.
template <typename Result, typename Call, typename Then>
Result CallOn(CommunicatorThread& thread, TimePoint deadline, Call call, Then then) {
  std::promise<Result> promise;
  std::future<Result> future = promise.get_future();
  thread.Post(deadline, [=, promise = std::move(promise)]() mutable {
    const Result result = Catching<Result>(call);
    promise.set_value(result);
    then(result);
  });
  if (future.wait_until(deadline + kMaxWait) == std::future_status::ready) return future.get();
  return absl::DeadlineExceededError("the library did not return in time");
}

}  // namespace

CommunicatorPool::CommunicatorPool(RankFactories factories, const CommunicatorOptions& options)
    : factories_(std::move(factories)),
      options_(options),
      table_(options.max_communicators, options.stall_timeout) {
  end_.set_worker_id(RandomId());
  // The number changes with the meaning of the messages, so that two releases fall back to gRPC.
  end_.set_library(Cat(factories_.front()->library(), " (protocol 2)"));
  end_.set_device_id(factories_.front()->device_id());
  for (const auto& factory : std::span(factories_).subspan(1))
    end_.add_other_device_ids(factory->device_id());
  while (std::ssize(free_buffers_) < kNumStagingBuffers)
    free_buffers_.push_back(std::make_unique<LaneBuffers>(factories_));
}

CommunicatorPool::~CommunicatorPool() {
  is_closing_ = true;
  for (std::shared_ptr<PeerCommunicator>& communicator : table_.All())
    Remove(std::move(communicator));
}

bool CommunicatorPool::Suits(const v1::LinkEnd& peer) {
  std::string problem;
  if (!IsName(peer.worker_id()) || !IsName(peer.library())) {
    problem = "it offers no other transport";
  } else if (peer.library() != end_.library()) {
    problem = Cat("it has ", peer.library(), " and this worker ", end_.library());
  } else if (peer.other_device_ids_size() >= kMaxRanks) {
    problem = "it has too many ranks";
  } else if (LanesTo(peer).count() > 1 && !factories_.front()->allows_concurrent_calls()) {
    problem = "a link between several ranks needs a newer NCCL";
  } else if (std::ranges::any_of(
                 factories_, [&](const auto& own) { return HasDevice(peer, own->device_id()); })) {
    problem = "it is on the same GPU, which NCCL refuses";
  }
  if (!problem.empty()) LogOnce(Cat("using gRPC with a peer: ", problem));
  return problem.empty();
}

CommunicatorPool::DeviceLock CommunicatorPool::TryLock() {
  std::unique_lock lock(mutex_);
  const TimePoint deadline = locked_since_.value_or(Clock::now()) + kMaxWait;
  if (!returned_.wait_until(lock, deadline, [this] { return !locked_since_; })) return nullptr;
  locked_since_ = Clock::now();
  lock.unlock();
  return {this, [](CommunicatorPool* pool) {
            const std::lock_guard guard(pool->mutex_);
            pool->locked_since_.reset();
            pool->returned_.notify_all();
          }};
}

std::shared_ptr<LaneBuffers> CommunicatorPool::TakeStagingBuffer() {
  std::unique_lock lock(mutex_);
  if (!returned_.wait_for(lock, kMaxWait, [this] { return !free_buffers_.empty(); }))
    return nullptr;
  LaneBuffers* const taken = free_buffers_.back().release();
  free_buffers_.pop_back();
  lock.unlock();
  return {taken, [this](LaneBuffers* buffer) {
            const std::lock_guard guard(mutex_);
            free_buffers_.emplace_back(buffer);
            returned_.notify_all();
          }};
}

absl::StatusOr<std::shared_ptr<PeerCommunicator>> CommunicatorPool::Add(const std::string& peer,
                                                                        uint64_t id, Lanes lanes) {
  auto communicator = std::make_shared<PeerCommunicator>(peer, id, lanes);
  KVRELAY_ASSIGN_OR_RETURN(auto displaced, table_.Add(communicator, Clock::now()));
  for (std::shared_ptr<PeerCommunicator>& each : displaced) Abort(std::move(each));
  return communicator;
}

void CommunicatorPool::Remove(std::shared_ptr<PeerCommunicator> communicator) {
  if (table_.Remove(*communicator)) Abort(std::move(communicator));
}

void CommunicatorPool::Abort(std::shared_ptr<PeerCommunicator> communicator) {
  thread_.Post(Clock::now(),
               [communicator = std::move(communicator)] { communicator->device.reset(); });
}

void CommunicatorPool::Fail(const std::shared_ptr<PeerCommunicator>& communicator,
                            const absl::Status& cause) {
  LogWarning("using gRPC with worker ", communicator->peer,
             " for a while, as its link failed: ", cause.message());
  ++totals_.num_failed;
  table_.NoteFailure(communicator->peer, Clock::now());
  Remove(communicator);
}

void CommunicatorPool::PassOver(const std::string& peer, std::string_view why) {
  table_.NoteFailure(peer, Clock::now());
  LogOnce(Cat("using gRPC with worker ", peer, ": ", why));
}

void CommunicatorPool::LogOnce(const std::string& line) {
  const std::lock_guard lock(mutex_);
  if (logged_.size() == kMaxLoggedLines) logged_.clear();
  if (logged_.insert(line).second)
    LogLine(options_.is_expected ? LogLevel::kWarning : LogLevel::kInfo, line);
}

absl::StatusOr<std::string> CommunicatorPool::Invitation(Lanes lanes, TimePoint deadline) {
  while (std::ssize(invitations_) < lanes.count()) {
    if (num_open_invitations_ >= kMaxOpenInvitations) {
      return absl::ResourceExhaustedError(
          "too many links have failed to connect; restart the worker to try again");
    }
    ++num_open_invitations_;
    KVRELAY_ASSIGN_OR_RETURN(std::string invitation,
                             CallOn<absl::StatusOr<std::string>>(
                                 thread_, deadline, [this] { return factories_.front()->Invite(); },
                                 [](const auto&) {}));
    invitations_.push_back(std::move(invitation));
  }
  return absl::StrJoin(std::span(invitations_).first(lanes.count()), "");
}

absl::Status CommunicatorPool::AwaitIdle(LaneCommunicators& communicator,
                                         TimePoint deadline) const {
  for (const TimePoint start = Clock::now(); !communicator.IsIdle();) {
    const TimePoint now = Clock::now();
    if (is_closing_) return absl::CancelledError("the worker is shutting down");
    if (now > deadline)
      return absl::DeadlineExceededError("the transfer did not end in time (--stall-timeout)");
    std::this_thread::sleep_for(now - start < kMaxWait ? kPollInterval : kSlowPollInterval);
  }
  return absl::OkStatus();
}

absl::Status CommunicatorPool::Connect(const Transfer& probe, const std::string& invitation,
                                       std::optional<uint64_t> checksum, TimePoint deadline) {
  const bool sends = !checksum;
  const Lanes lanes = probe.communicator->lanes;
  probe.communicator->device =
      std::make_unique<LaneCommunicators>(factories_, lanes, invitation, sends);
  LaneCommunicators& device = *probe.communicator->device;
  KVRELAY_RETURN_IF_ERROR(AwaitIdle(device, deadline));
  if (sends) num_open_invitations_ -= lanes.count();
  device.Post(*probe.buffer);
  KVRELAY_RETURN_IF_ERROR(AwaitIdle(device, deadline));
  if (sends || probe.buffer->Checksum() == checksum) return absl::OkStatus();
  return absl::DataLossError("the probe has the wrong checksum");
}

void CommunicatorPool::StartConnecting(Transfer probe, std::string invitation,
                                       std::optional<uint64_t> checksum) {
  ++probe.communicator->sequence;
  const TimePoint deadline = Clock::now() + kConnectingTimeouts * options_.stall_timeout;
  thread_.Post(deadline, [=, this, probe = std::move(probe), invitation = std::move(invitation)] {
    const absl::Status status =
        Catching<absl::Status>([&] { return Connect(probe, invitation, checksum, deadline); });
    if (!status.ok()) {
      if (!is_closing_) Fail(probe.communicator, status);
      return probe.communicator->device.reset();
    }
    probe.communicator->is_connected = true;
    LogInfo("using ", end_.library(), " with worker ", probe.communicator->peer,
            ": the probe arrived whole");
    ++totals_.num_made;
  });
}

absl::Status CommunicatorPool::Move(const Transfer& transfer, TimePoint deadline) {
  ++transfer.communicator->sequence;
  const auto move = [this, transfer, deadline] {
    LaneCommunicators* const device = transfer.communicator->device.get();
    if (!device) return absl::AbortedError("it was aborted after another transfer");
    device->Post(*transfer.buffer);
    return AwaitIdle(*device, deadline);
  };
  return CallOn<absl::Status>(thread_, deadline, move,
                              [communicator = transfer.communicator](const absl::Status& status) {
                                if (!status.ok()) communicator->device.reset();
                              });
}

}  // namespace kvrelay
