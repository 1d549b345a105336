#include "tests/end_to_end/loopback.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/check.h"

namespace kvrelay::test {
namespace {

int Dial(const Address& address) {
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const sockaddr_in target = {
      .sin_family = AF_INET, .sin_port = htons(address.port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  KVRELAY_CHECK(connect(fd, reinterpret_cast<const sockaddr*>(&target), sizeof target) == 0);
  return fd;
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

}  // namespace kvrelay::test
