// NCCL's transfers between two ranks, on loopback. Every call is first "in
// progress". Unequal sizes fail, a dead peer never answers, and a device works on one
// transfer at a time, in the order of their posting.
//
// KVRELAY_EMULATED_NCCL names a fault. "no-shm" fails every probe, as a small /dev/shm does. The
// others strike once, half way through the process's first send after a probe: "corrupt", "die",
// "freeze", and "stall", which sends no more. With "deaf", the first such receive is never posted.
// With "stuck-abort", an abort never returns, and with "other-version" or "old-version" the library
// reports another version.
#include <arpa/inet.h>
#include <nccl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <list>
#include <memory>
#include <thread>
#include <utility>

#include "tests/cuda/emulation/device.h"
#include "tests/cuda/emulation/nccl_state.h"

namespace kvrelay::emulation {
namespace {

void RequireOneThread() {
  static const std::thread::id first = std::this_thread::get_id();
  if (std::this_thread::get_id() != first) Fail("NCCL was called from a second thread");
}

// Rank 0 must be in the process that made the id.
struct Id {
  sockaddr_in address;
  int listener;
};

// Bytes on their way through a socket.
struct Flow {
  char* data;
  size_t size;
  size_t done = 0;

  bool Advance(int socket, bool sends, size_t end) {
    for (ssize_t count = 1; done < end && count > 0; done += std::max<ssize_t>(count, 0)) {
      count = sends ? send(socket, data + done, end - done, MSG_DONTWAIT | MSG_NOSIGNAL)
                    : recv(socket, data + done, end - done, MSG_DONTWAIT);
    }
    return done >= end;
  }
  bool Advance(int socket, bool sends) { return Advance(socket, sends, size); }
};

}  // namespace

struct LinkEnd {
  const int device = CurrentDevice();
  int listener = -1;
  int socket = -1;
  char peer_device = 0;
  Flow greeting{&peer_device, 1};
  bool has_greeted = false;
  bool was_polled = false;
  int num_posted = 0;
  std::function<void()> enqueue;  // what has been posted, and is not on its stream yet
  ncclResult_t error = ncclSuccess;
  bool is_aborted = false;
  bool is_deaf = false;

  ncclResult_t Poll() {
    if (!std::exchange(was_polled, true)) return ncclInProgress;
    if (socket < 0) socket = accept(listener, nullptr, nullptr);
    if (socket < 0) return ncclInProgress;
    if (const char own = static_cast<char>(device); !std::exchange(has_greeted, true))
      send(socket, &own, 1, MSG_NOSIGNAL);
    if (!greeting.Advance(socket, /*sends=*/false)) return ncclInProgress;
    // The tests that set NCCL_HOSTID give each process another.
    if (peer_device == device && std::getenv("NCCL_HOSTID") == nullptr) return ncclInvalidUsage;
    if (is_deaf) return ncclInProgress;
    if (enqueue) std::exchange(enqueue, nullptr)();
    return error;
  }
};

namespace {

class Transfer {
 public:
  Transfer(std::shared_ptr<LinkEnd> rank, bool sends, Flow payload)
      : rank_(std::move(rank)),
        sends_(sends),
        payload_(payload),
        place_(Line().insert(Line().end(), this)) {
    static bool has_struck = false;
    is_struck_ = sends && rank_->num_posted > 1 && !std::exchange(has_struck, true);
  }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() { Line().erase(place_); }

  bool Attempt() {
    if (rank_->is_aborted) return true;
    if (Line().front() != this || !header_.Advance(rank_->socket, sends_)) return false;
    if (size_ != payload_.size) rank_->error = ncclInvalidUsage;
    if (rank_->error != ncclSuccess || !payload_.Advance(rank_->socket, sends_, payload_.size / 2))
      return false;
    if (is_struck_ && IsFault("stall")) return false;
    if (std::exchange(is_struck_, false)) {
      if (IsFault("corrupt")) payload_.data[payload_.done] ^= 1;
      if (IsFault("die")) raise(SIGKILL);
      if (IsFault("freeze")) raise(SIGSTOP);
    }
    return payload_.Advance(rank_->socket, sends_);
  }

 private:
  std::list<const Transfer*>& Line() const {
    static auto* const lines = new std::list<const Transfer*>[kNumDevices];
    return lines[rank_->device];
  }

  const std::shared_ptr<LinkEnd> rank_;
  const bool sends_;
  Flow payload_;
  uint64_t size_ = payload_.size;
  Flow header_{reinterpret_cast<char*>(&size_), sizeof size_};
  const std::list<const Transfer*>::iterator place_;
  bool is_struck_ = false;
};

ncclResult_t Post(const std::shared_ptr<LinkEnd>& rank, bool sends, Flow payload,
                  cudaStream_t stream) {
  RequireOneThread();
  RequireDeviceMemory(payload.data, payload.size, "NCCL's buffer");
  if (rank->enqueue || rank->greeting.done == 0) Fail("NCCL was called while in progress");
  rank->was_polled = false;
  ++rank->num_posted;
  if (IsFault("no-shm")) rank->error = ncclSystemError;
  static bool was_deaf = false;
  rank->is_deaf = IsFault("deaf") && rank->num_posted > 1 && !std::exchange(was_deaf, true);
  rank->enqueue = [=] {
    const auto lock = Lock();
    EnqueueAttempts(stream, [transfer = std::make_shared<Transfer>(rank, sends, payload)] {
      return transfer->Attempt();
    });
  };
  return ncclInProgress;
}

}  // namespace
}  // namespace kvrelay::emulation

using namespace kvrelay::emulation;  // NOLINT(google-build-using-namespace)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE + (IsFault("other-version") ? 1 : 0);
  if (IsFault("old-version")) *version = NCCL_VERSION(2, 26, 2);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "unhandled system error";
}

const char* ncclGetLastError(ncclComm_t /*communicator*/) {
  return IsFault("no-shm") ? "no space left in /dev/shm" : "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* unique) {
  RequireOneThread();
  Id id{{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}},
        socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0)};
  auto* const address = reinterpret_cast<sockaddr*>(&id.address);
  socklen_t size = sizeof id.address;
  if (bind(id.listener, address, size) != 0 || listen(id.listener, 1) != 0 ||
      getsockname(id.listener, address, &size) != 0) {
    return ncclSystemError;
  }
  *unique = {};
  std::memcpy(unique->internal, &id, sizeof id);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int num_ranks, ncclUniqueId unique,
                                    int index, ncclConfig_t* config) {
  RequireOneThread();
  if (num_ranks != 2 || config->blocking != 0)
    Fail("a communicator of a kind that is not emulated");
  Id id{};
  std::memcpy(&id, unique.internal, sizeof id);
  LinkEnd& rank = *(*communicator = new ncclComm{std::make_shared<LinkEnd>()})->end;
  if (index == 0) {
    rank.listener = id.listener;
    return ncclInProgress;
  }
  id.address.sin_addr = {htonl(INADDR_LOOPBACK)};
  rank.socket = socket(AF_INET, SOCK_STREAM, 0);
  return connect(rank.socket, reinterpret_cast<sockaddr*>(&id.address), sizeof id.address) == 0
             ? ncclInProgress
             : ncclSystemError;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  RequireOneThread();
  const auto lock = Lock();
  *state = communicator->end->Poll();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t /*bytes*/, int /*peer*/,
                      ncclComm_t communicator, cudaStream_t stream) {
  return Post(communicator->end, /*sends=*/true,
              {static_cast<char*>(const_cast<void*>(data)), count}, stream);
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t /*bytes*/, int /*peer*/,
                      ncclComm_t communicator, cudaStream_t stream) {
  return Post(communicator->end, /*sends=*/false, {static_cast<char*>(data), count}, stream);
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  const std::unique_ptr<ncclComm> owner(communicator);
  if (communicator->group) return ncclSuccess;
  RequireOneThread();
  while (IsFault("stuck-abort")) pause();
  const auto lock = Lock();
  LinkEnd& rank = *communicator->end;
  rank.is_aborted = true;
  rank.enqueue = nullptr;
  for (const int descriptor : {rank.listener, rank.socket}) close(descriptor);
  return ncclSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
