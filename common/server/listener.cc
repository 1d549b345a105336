#include "common/server/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <limits>
#include <set>
#include <span>
#include <string>
#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

constexpr std::chrono::milliseconds kRetryDelay(100);
constexpr std::chrono::minutes kWarningPeriod(1);
// The epoll key of every descriptor but the silent connections, which count from 1.
constexpr uint64_t kNoConnection = 0;

void SetOption(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

bool Watch(int epoll, int descriptor, uint64_t key) {
  epoll_event event{.events = EPOLLIN, .data = {.u64 = key}};
  return epoll_ctl(epoll, EPOLL_CTL_ADD, descriptor, &event) == 0;
}

// Returns 0 if the descriptor is closed.
ino_t InodeOf(int descriptor) {
  struct stat state {};
  return fstat(descriptor, &state) == 0 ? state.st_ino : 0;
}

bool HasIpv6() {
  const int trial = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
  return trial >= 0 && close(trial) == 0;
}

union SocketAddress {
  sockaddr_in6 v6;
  sockaddr_in v4;
  sockaddr generic;

  in_port_t& port() { return generic.sa_family == AF_INET6 ? v6.sin6_port : v4.sin_port; }
};

// Returns the bound socket, or minus the errno. A `port` of 0 becomes the one that was picked.
int BindSocket(const addrinfo& place, int& port) {
  const int bound = socket(place.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (bound < 0) return -errno;
  if (place.ai_family == AF_INET6) SetOption(bound, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  SocketAddress address{};
  std::memcpy(&address, place.ai_addr, place.ai_addrlen);
  address.port() = htons(port);
  // SO_REUSEADDR gets past the closed connections of an earlier process. It would also let a second
  // worker bind the port until this one listens, so it is on only for as long as it is needed.
  for (const int reuses : {0, 1}) {
    SetOption(bound, SOL_SOCKET, SO_REUSEADDR, reuses);
    if (bind(bound, &address.generic, place.ai_addrlen) != 0) continue;
    SetOption(bound, SOL_SOCKET, SO_REUSEADDR, 0);
    socklen_t size = sizeof address;
    getsockname(bound, &address.generic, &size);
    port = ntohs(address.port());
    return bound;
  }
  const int error = errno;
  close(bound);
  return -error;
}

absl::Status CannotListen(const Address& address, std::string_view cause) {
  return Error(absl::StatusCode::kUnavailable, "cannot listen on ", address.ToString(), ": ",
               cause);
}

absl::Status CannotListen(const Address& address, int error) {
  return CannotListen(address, error == EADDRINUSE      ? "the port is taken"
                               : error == EADDRNOTAVAIL ? "the address is not this machine's"
                                                        : std::strerror(error));
}

}  // namespace

Listener::Listener(Address address, ListenerOptions options)
    : address_(std::move(address)),
      options_(options),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      wake_(eventfd(0, EFD_CLOEXEC)) {}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Bind(const Address& address,
                                                         ListenerOptions options) {
  std::string host = address.host;
  if (options.takes_every_address) host = HasIpv6() ? "::" : "0.0.0.0";
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found))
    return CannotListen(address, gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> places(found, freeaddrinfo);

  std::unique_ptr<Listener> listener(new Listener(address, options));
  if (!Watch(listener->epoll_, listener->wake_, kNoConnection)) return CannotListen(address, errno);
  int error = 0;
  std::set<std::string> seen;  // /etc/hosts may list an address twice.
  for (const addrinfo* place = found; place; place = place->ai_next) {
    if (!seen.emplace(reinterpret_cast<const char*>(place->ai_addr), place->ai_addrlen).second)
      continue;
    const int socket = BindSocket(*place, listener->address_.port);
    if (socket == -EADDRINUSE) return CannotListen(address, EADDRINUSE);
    // Other failures are fine if one address works: localhost has ::1 even where IPv6 is off.
    if (socket < 0) {
      error = -socket;
    } else {
      listener->sockets_.push_back(socket);
    }
  }
  if (listener->sockets_.empty()) return CannotListen(address, error);
  return listener;
}

Listener::~Listener() {
  if (thread_.joinable()) {
    thread_.request_stop();
    eventfd_write(wake_, 1);
    thread_.join();
  }
  for (const int socket : sockets_) close(socket);
  while (!silent_.empty()) Drop(silent_.begin());
  close(wake_);
  close(epoll_);
}

absl::Status Listener::Accept(Sink sink) {
  const std::lock_guard lock(mutex_);
  sink_ = std::move(sink);
  if (thread_.joinable()) return absl::OkStatus();
  for (const int socket : sockets_) {
    SetOption(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    if (listen(socket, std::numeric_limits<int>::max()) != 0 ||
        !Watch(epoll_, socket, kNoConnection))
      return CannotListen(address_, errno);
  }
  thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
  return absl::OkStatus();
}

size_t Listener::max_connections() const {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<size_t>(static_cast<double>(limit.rlim_cur) * options_.descriptor_share);
}

bool Listener::IsFull() {
  const std::lock_guard lock(mutex_);
  return is_out_of_descriptors_ || (silent_.empty() && !HasRoom());
}

void Listener::Run(const std::stop_token& stop) {
  std::array<epoll_event, 256> events;
  for (int timeout_millis = -1; !stop.stop_requested();) {
    const int num_events = epoll_wait(epoll_, events.data(), events.size(), timeout_millis);
    std::unique_lock lock(mutex_);
    for (const epoll_event& event : std::span(events).first(std::max(num_events, 0))) {
      const uint64_t key = event.data.u64;
      if (const auto found = silent_.find(key); found != silent_.end()) HandOver(found);
    }
    while (!silent_.empty() && silent_.begin()->second.deadline <= Clock::now())
      Drop(silent_.begin());
    // Each round accepts one connection per socket, so that a flood cannot delay the hand-overs
    // above.
    is_out_of_descriptors_ = false;
    for (const int socket : sockets_) is_out_of_descriptors_ |= !AcceptFrom(socket);
    timeout_millis = silent_.empty() && !is_out_of_descriptors_ ? -1 : kRetryDelay.count();
    if (!is_out_of_descriptors_) continue;
    lock.unlock();
    std::this_thread::sleep_for(kRetryDelay);
  }
}

// Returns false if a connection has to wait, because the process has no descriptor for it.
bool Listener::AcceptFrom(int socket) {
  const int connection = accept4(socket, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (connection < 0) {
    if (errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM) return true;
    if (silent_.empty()) return false;
    Drop(silent_.begin());
    return true;
  }
  handed_over_.erase(connection);
  if (!HasRoom()) {
    if (Clock::now() >= next_warning_) {
      next_warning_ = Clock::now() + kWarningPeriod;
      LogWarning(address_.ToString(), " has its most connections, ", max_connections(),
                 ", and is closing some; for more, raise the limit on open files (ulimit -n)");
    }
    if (silent_.empty()) {
      close(connection);
      return true;
    }
    Drop(silent_.begin());
  }
  if (Watch(epoll_, connection, ++num_accepted_)) {
    silent_[num_accepted_] = {connection, socket, Clock::now() + options_.silence_timeout};
  } else {
    close(connection);
  }
  return true;
}

void Listener::HandOver(SilentConnections::iterator connection) {
  const auto [descriptor, listening_socket, deadline] = connection->second;
  if (char first = 0; recv(descriptor, &first, 1, MSG_PEEK) != 1) return Drop(connection);
  epoll_ctl(epoll_, EPOLL_CTL_DEL, descriptor, nullptr);
  silent_.erase(connection);
  SetOption(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
  // A client that has vanished while idle must not keep its place for ever.
  SetOption(descriptor, SOL_SOCKET, SO_KEEPALIVE, 1);
  handed_over_[descriptor] = InodeOf(descriptor);
  sink_(descriptor, listening_socket);
}

void Listener::Drop(SilentConnections::iterator connection) {
  close(connection->second.descriptor);
  silent_.erase(connection);
}

bool Listener::HasRoom() {
  const size_t limit = max_connections();
  if (silent_.size() + handed_over_.size() < limit) return true;
  std::erase_if(handed_over_,
                [](const auto& entry) { return InodeOf(entry.first) != entry.second; });
  return silent_.size() + handed_over_.size() < limit;
}

}  // namespace kvrelay
