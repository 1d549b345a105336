// Plain TCP on 127.0.0.1.
#pragma once

#include <string>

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

}  // namespace kvrelay::test
