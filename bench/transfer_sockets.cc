#include "bench/transfer_sockets.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <limits>
#include <vector>

#include "common/base/check.h"
#include "common/base/clock.h"

namespace kvrelay {
namespace {

constexpr int64_t kBlockBytes = 512 << 10;
constexpr int64_t kLinkBlockBytes = 64 << 10;
constexpr double kUnlimited = std::numeric_limits<double>::infinity();
// A sleep may last this much too long without slowing the link.
constexpr Duration kSleepSlack = std::chrono::milliseconds(2);

sockaddr_in Loopback(int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

// Sockets that it accepts inherit its options.
int NewSocket() {
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  KVRELAY_CHECK(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
  return fd;
}

int Listen() {
  const int fd = NewSocket();
  const sockaddr_in any_port = Loopback(0);
  KVRELAY_CHECK(bind(fd, reinterpret_cast<const sockaddr*>(&any_port), sizeof any_port) == 0 &&
                listen(fd, SOMAXCONN) == 0);
  return fd;
}

int PortOf(int listener) {
  sockaddr_in bound{};
  socklen_t size = sizeof bound;
  KVRELAY_CHECK(getsockname(listener, reinterpret_cast<sockaddr*>(&bound), &size) == 0);
  return ntohs(bound.sin_port);
}

// -1 on failure.
int Dial(int port) {
  const int fd = NewSocket();
  const sockaddr_in target = Loopback(port);
  if (connect(fd, reinterpret_cast<const sockaddr*>(&target), sizeof target) == 0) return fd;
  close(fd);
  return -1;
}

[[noreturn]] void SendOnRequest(int fd) {
  const std::vector<char> block(kBlockBytes, 1);
  for (int64_t left = 0; recv(fd, &left, sizeof left, MSG_WAITALL) == sizeof left;) {
    while (left > 0) {
      const ssize_t size = send(fd, block.data(), std::min(left, kBlockBytes), MSG_NOSIGNAL);
      if (size < 0) _exit(1);
      left -= size;
    }
  }
  _exit(0);
}

void Forward(int from, int to, const std::atomic<double>& bytes_per_s) {
  std::vector<char> block(kLinkBlockBytes);
  TimePoint arrival;
  for (ssize_t size = 0; (size = read(from, block.data(), block.size())) > 0;) {
    arrival = std::max(arrival, Clock::now() - kSleepSlack) + FromSeconds(size / bytes_per_s);
    std::this_thread::sleep_until(arrival);
    if (send(to, block.data(), size, MSG_NOSIGNAL) != size) break;
  }
  shutdown(from, SHUT_RDWR);
  shutdown(to, SHUT_RDWR);
}

}  // namespace

TcpSender::TcpSender() {
  const int listener = Listen();
  socket_ = Dial(PortOf(listener));
  KVRELAY_CHECK(socket_ >= 0);
  const int far = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
  close(listener);
  child_ = fork();
  KVRELAY_CHECK(child_ >= 0);
  if (child_ == 0) {
    close(socket_);
    SendOnRequest(far);
  }
  close(far);
  const timeval timeout{.tv_sec = 10};
  setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
}

TcpSender::~TcpSender() {
  kill(child_, SIGKILL);
  waitpid(child_, nullptr, 0);
  close(socket_);
}

absl::Status TcpSender::Fetch(int64_t size_bytes) const {
  std::vector<char> block(kBlockBytes);
  send(socket_, &size_bytes, sizeof size_bytes, MSG_NOSIGNAL);
  for (int64_t left = size_bytes; left > 0;) {
    const ssize_t size = read(socket_, block.data(), block.size());
    if (size <= 0) return absl::UnavailableError("the plain TCP sender has stopped");
    left -= size;
  }
  return absl::OkStatus();
}

ThrottledLink::ThrottledLink(int target_port)
    : listener_(Listen()),
      bytes_per_s_(kUnlimited),
      thread_([this, target_port](const std::stop_token& stop) { Serve(stop, target_port); }) {}

ThrottledLink::~ThrottledLink() {
  shutdown(listener_, SHUT_RDWR);  // ends a wait in accept
  thread_ = {};
  close(listener_);
}

Address ThrottledLink::address() const { return {"127.0.0.1", PortOf(listener_)}; }

void ThrottledLink::Serve(const std::stop_token& stop, int target_port) const {
  for (int near = 0; (near = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
    if (const int far = Dial(target_port); far >= 0) {
      {
        const std::stop_callback hang_up(stop, [near] { shutdown(near, SHUT_RDWR); });
        const std::jthread requests([&] { Forward(near, far, kUnlimited); });
        Forward(far, near, bytes_per_s_);
      }
      close(far);
    }
    close(near);
  }
}

}  // namespace kvrelay
