#include "tests/end_to_end/loopback.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <vector>

#include "common/base/check.h"

namespace kvrelay::test {
namespace {

int NewSocket() { return socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); }

sockaddr_in Loopback(int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

int Dial(const Address& address) {
  const int fd = NewSocket();
  const sockaddr_in target = Loopback(address.port);
  KVRELAY_CHECK(connect(fd, reinterpret_cast<const sockaddr*>(&target), sizeof target) == 0);
  return fd;
}

bool IsReadable(int fd) {
  pollfd request{fd, POLLIN};
  return poll(&request, 1, /*timeout=*/5) > 0;
}

}  // namespace

std::string HttpGet(const Address& address, const std::string& path) {
  const int fd = Dial(address);
  const std::string request = "GET " + path + " HTTP/1.1\r\nConnection: close\r\n\r\n";
  send(fd, request.data(), request.size(), MSG_NOSIGNAL);
  std::string response;
  char block[4096];
  for (ssize_t size = 0; (size = read(fd, block, sizeof block)) > 0;) response.append(block, size);
  close(fd);
  return response;
}

OpenPost::OpenPost(const Address& address, const std::string& path, const std::string& body)
    : socket_(Dial(address)) {
  const std::string request = "POST " + path +
                              " HTTP/1.1\r\nContent-Length: " + std::to_string(body.size()) +
                              "\r\n\r\n" + body;
  send(socket_, request.data(), request.size(), MSG_NOSIGNAL);
}

OpenPost::~OpenPost() { close(socket_); }

Link::Link(const Address& target) : target_(target), listener_(NewSocket()) {
  sockaddr_in bound = Loopback(0);
  socklen_t size = sizeof bound;
  auto* const generic = reinterpret_cast<sockaddr*>(&bound);
  KVRELAY_CHECK(bind(listener_, generic, size) == 0 && listen(listener_, SOMAXCONN) == 0 &&
                getsockname(listener_, generic, &size) == 0);
  address_ = {"127.0.0.1", ntohs(bound.sin_port)};
  thread_ = std::jthread([this](const std::stop_token& stop) { Serve(stop); });
}

Link::~Link() {
  thread_ = {};
  close(listener_);
}

void Link::Serve(const std::stop_token& stop) const {
  std::vector<std::jthread> connections;
  while (!stop.stop_requested()) {
    if (!IsReadable(listener_)) continue;
    connections.emplace_back(
        [this, stop, near = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC)] {
          const int far = Dial(target_);
          std::thread back([&] { Forward(stop, far, near); });
          Forward(stop, near, far);
          back.join();
          close(near);
          close(far);
        });
  }
}

void Link::Forward(const std::stop_token& stop, int from, int to) const {
  char block[1 << 16];
  while (!stop.stop_requested() && !is_cut_) {
    if (!IsReadable(from)) continue;
    const ssize_t size = read(from, block, sizeof block);
    if (size <= 0 || is_cut_ || send(to, block, size, MSG_NOSIGNAL) != size) break;
  }
  shutdown(from, SHUT_RDWR);
  shutdown(to, SHUT_RDWR);
}

}  // namespace kvrelay::test
