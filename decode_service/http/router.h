#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/server/call_gate.h"
#include "decode_service/http/protocol.h"

namespace kvrelay::http {

// Admits each request, and runs its route on the right thread. Thread-safe.
class Router {
 public:
  // This object must outlive the calls on the threads of `context.serving`.
  Router(std::span<const Protocol> protocols, ApiContext context, const CallGate& gate);

  // Returns false if no route has the path. It does not block.
  bool Serve(const std::shared_ptr<HttpExchange>& exchange);

  // The members of request bodies that no route knows, and that were ignored.
  int64_t num_unknown_fields() const { return num_unknown_fields_; }

 private:
  struct Entry {
    Route route;
    ErrorShape error_shape;
  };

  absl::Status Dispatch(const Route& route, ApiRequest request);
  void Handle(const Route& route, const ApiRequest& request);

  const ApiContext context_;
  const CallGate& gate_;
  std::vector<Entry> entries_;
  std::atomic<int64_t> num_unknown_fields_ = 0;
};

// The error shape of the protocol whose root holds `path`, or null.
ErrorShape FindErrorShape(std::span<const Protocol> protocols, const std::string& path);

}  // namespace kvrelay::http
