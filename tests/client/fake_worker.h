#pragma once

#include <memory>
#include <string>

namespace kvrelay::test {

// An InferenceService on loopback whose tokens are bytes. Choice i of every answer is "hello i",
// streamed in two pieces with the last choice first. Some prompts act otherwise: "fail" is refused
// after the first piece, and "hang" then waits to be cancelled. Thread-safe.
class FakeWorker {
 public:
  FakeWorker();
  ~FakeWorker();

  const std::string& address() const;

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

// A loopback address that refuses connections for as long as this object holds it.
class ClosedPort {
 public:
  ClosedPort();
  ClosedPort(const ClosedPort&) = delete;
  ClosedPort& operator=(const ClosedPort&) = delete;
  ~ClosedPort();

  const std::string& address() const { return address_; }

 private:
  int socket_;
  std::string address_;
};

}  // namespace kvrelay::test
