#include "common/transfer/link_hub.h"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <future>

#include "common/base/random.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

// Far longer than a parcel takes, and shorter than setting up a link.
constexpr std::chrono::milliseconds kPatience(100);
constexpr std::chrono::microseconds kPollInterval(50);
constexpr std::chrono::milliseconds kSlowPollInterval(1);
// Each costs a thread and a descriptor for good.
constexpr int kMaxOpenInvitations = 64;
constexpr size_t kMaxLoggedLines = 256;
constexpr size_t kMaxNameBytes = 64;

// Whether a peer's text is fit for a key and for the log.
bool IsName(const std::string& text) {
  return !text.empty() && text.size() <= kMaxNameBytes && absl::CEscape(text) == text;
}

absl::Status AwaitIdle(Communicator& link, TimePoint deadline) {
  for (const TimePoint start = Clock::now(); !link.IsIdle();) {
    const TimePoint now = Clock::now();
    if (now > deadline)
      return absl::DeadlineExceededError("the transfer did not end in time (--stall-timeout)");
    std::this_thread::sleep_for(now - start < kPatience ? kPollInterval : kSlowPollInterval);
  }
  return absl::OkStatus();
}

// Runs `call` on `thread`, hands over its result, and only then runs `then` with it.
template <typename Result, typename Call, typename Then>
Result CallOn(LinkThread& thread, TimePoint deadline, Call call, Then then) {
  std::promise<Result> promise;
  std::future<Result> future = promise.get_future();
  thread.Post(deadline, [=, promise = std::move(promise)]() mutable {
    Result result;
    try {
      result = call();
    } catch (const std::exception& error) {
      result = absl::UnavailableError(error.what());
    }
    promise.set_value(result);
    then(result);
  });
  if (future.wait_until(deadline + kPatience) == std::future_status::ready) return future.get();
  return absl::DeadlineExceededError("the library did not return in time");
}

}  // namespace

LinkHub::LinkHub(std::unique_ptr<CommunicatorFactory> factory, const LinkOptions& options)
    : factory_(std::move(factory)),
      options_(options),
      table_(options.max_links, options.stall_timeout) {
  end_.set_worker_id(RandomId());
  end_.set_library(factory_->library());
  end_.set_device_id(factory_->device_id());
  while (std::ssize(parcels_) < kNumParcels) parcels_.push_back(factory_->CreateStagingBuffer());
}

LinkHub::~LinkHub() {
  for (std::shared_ptr<Link>& link : table_.All()) Remove(std::move(link));
}

bool LinkHub::Suits(const v1::LinkEnd& peer) {
  std::string problem;
  if (!IsName(peer.worker_id()) || !IsName(peer.library())) {
    problem = "it offers no other transport";
  } else if (peer.library() != end_.library()) {
    problem = Cat("it has ", peer.library(), " and this worker ", end_.library());
  } else if (peer.device_id() == end_.device_id()) {
    problem = "it is on the same GPU, which NCCL refuses";
  }
  if (!problem.empty()) LogOnce(Cat("using gRPC with a peer: ", problem));
  return problem.empty();
}

LinkHub::Turn LinkHub::TakeTurn() {
  std::unique_lock lock(mutex_);
  const TimePoint deadline = turn_taken_.value_or(Clock::now()) + kPatience;
  if (!returned_.wait_until(lock, deadline, [this] { return !turn_taken_; })) return nullptr;
  turn_taken_ = Clock::now();
  lock.unlock();
  return {this, [](LinkHub* hub) {
            const std::lock_guard guard(hub->mutex_);
            hub->turn_taken_.reset();
            hub->returned_.notify_all();
          }};
}

std::shared_ptr<StagingBuffer> LinkHub::TakeStagingBuffer() {
  std::unique_lock lock(mutex_);
  if (!returned_.wait_for(lock, kPatience, [this] { return !parcels_.empty(); })) return nullptr;
  StagingBuffer* const taken = parcels_.back().release();
  parcels_.pop_back();
  lock.unlock();
  return {taken, [this](StagingBuffer* parcel) {
            const std::lock_guard guard(mutex_);
            parcels_.emplace_back(parcel);
            returned_.notify_all();
          }};
}

absl::StatusOr<std::shared_ptr<Link>> LinkHub::Add(const std::string& peer, uint64_t id) {
  auto link = std::make_shared<Link>(Link{peer, id});
  KVRELAY_ASSIGN_OR_RETURN(std::shared_ptr<Link> displaced, table_.Add(link, Clock::now()));
  if (displaced) Abort(std::move(displaced));
  return link;
}

void LinkHub::Remove(std::shared_ptr<Link> link) {
  if (table_.Remove(*link)) Abort(std::move(link));
}

void LinkHub::Abort(std::shared_ptr<Link> link) {
  thread_.Post(Clock::now(), [link = std::move(link)] { link->device.reset(); });
}

void LinkHub::Fail(const std::shared_ptr<Link>& link, const absl::Status& cause) {
  LogWarning("using gRPC with worker ", link->peer,
             " for a while, as its link failed: ", cause.message());
  ++totals_.num_failed;
  table_.NoteFailure(link->peer, Clock::now());
  Remove(link);
}

void LinkHub::PassOver(const std::string& peer, std::string_view why) {
  table_.NoteFailure(peer, Clock::now());
  LogOnce(Cat("using gRPC with worker ", peer, ": ", why));
}

void LinkHub::LogOnce(const std::string& line) {
  const std::lock_guard lock(mutex_);
  if (logged_.size() == kMaxLoggedLines) logged_.clear();
  if (logged_.insert(line).second)
    LogLine(options_.is_expected ? LogLevel::kWarning : LogLevel::kInfo, line);
}

absl::StatusOr<std::string> LinkHub::Invitation(TimePoint deadline) {
  if (!invitation_.empty()) return invitation_;
  if (num_open_invitations_ >= kMaxOpenInvitations) {
    return absl::ResourceExhaustedError(
        "too many links have failed to connect; restart the worker to try again");
  }
  ++num_open_invitations_;
  KVRELAY_ASSIGN_OR_RETURN(
      invitation_,
      CallOn<absl::StatusOr<std::string>>(
          thread_, deadline, [this] { return factory_->Invite(); }, [](const auto&) {}));
  return invitation_;
}

void LinkHub::NoteConnected(const Link& link) {
  ++totals_.num_made;
  LogInfo("using ", end_.library(), " with worker ", link.peer, ": the probe arrived whole");
}

absl::Status LinkHub::Move(const Transfer& transfer, const std::string& invitation, bool sends,
                           TimePoint deadline) {
  ++transfer.link->sequence;
  const auto move = [this, transfer, invitation, sends, deadline] {
    std::unique_ptr<Communicator>& device = transfer.link->device;
    if (!invitation.empty()) device = factory_->Connect(invitation, sends);
    if (!device) return absl::AbortedError("it was aborted after another transfer");
    KVRELAY_RETURN_IF_ERROR(AwaitIdle(*device, deadline));
    if (sends && !invitation.empty()) --num_open_invitations_;
    device->Post(*transfer.parcel);
    return AwaitIdle(*device, deadline);
  };
  return CallOn<absl::Status>(thread_, deadline, move,
                              [link = transfer.link](const absl::Status& status) {
                                if (!status.ok()) link->device.reset();
                              });
}

}  // namespace kvrelay
