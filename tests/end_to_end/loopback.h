// Plain TCP on 127.0.0.1.
#pragma once

#include <atomic>
#include <string>
#include <thread>

#include "common/net/address.h"

namespace kvrelay::test {

// The whole response, status line and all.
std::string HttpGet(const Address& address, const std::string& path);

// A POST whose answer nobody reads. The connection is closed when this goes.
class OpenPost {
 public:
  OpenPost(const Address& address, const std::string& path, const std::string& body);
  OpenPost(const OpenPost&) = delete;
  OpenPost& operator=(const OpenPost&) = delete;
  ~OpenPost();

 private:
  const int socket_;
};

// Forwards connections to `target`, like a network link that a test can cut.
class Link {
 public:
  explicit Link(const Address& target);
  ~Link();

  const Address& address() const { return address_; }
  // While it is cut, open connections are closed and new ones dropped.
  void set_cut(bool is_cut) { is_cut_ = is_cut; }

 private:
  void Forward(const std::stop_token& stop, int from, int to) const;
  void Serve(const std::stop_token& stop) const;

  const Address target_;
  const int listener_;
  Address address_;
  std::atomic<bool> is_cut_ = false;
  std::jthread thread_;
};

}  // namespace kvrelay::test
