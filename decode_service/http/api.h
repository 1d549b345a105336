#pragma once

#include <atomic>
#include <cstdint>
#include <ctime>
#include <memory>
#include <string>

#include "common/engine/limits.h"
#include "common/server/call_gate.h"
#include "common/server/http_server.h"

namespace kvrelay {
class Serving;
}

namespace kvrelay::openai {

class Fields;

// The OpenAI-compatible routes, which docs/openai.md describes. Thread-safe.
class Api {
 public:
  // `model` is the name that the model is served under, and `root` says where it came from. This
  // object must outlive the calls on the threads of `serving`.
  Api(Serving& serving, const CallGate& gate, const std::string& model, const std::string& root);

  // Returns false if the path is none of these routes. It does not block.
  bool Serve(const std::shared_ptr<HttpExchange>& exchange);

  // The members of request bodies that no route knows, and that were ignored.
  int64_t num_unknown_fields() const { return num_unknown_fields_; }

 private:
  // A POST that the gate has admitted.
  struct Post {
    std::shared_ptr<HttpExchange> exchange;
    Caller caller;
    TimePoint arrival;
  };

  // A route that returns OK has answered, or will.
  using Route = absl::Status (Api::*)(const Post& post, Fields& body) const;

  static Route RouteOf(const std::string& path);
  void Handle(Route route, const Post& post);
  absl::Status Complete(const Post& post, Fields& body) const;
  absl::Status Tokenize(const Post& post, Fields& body) const;
  absl::Status Detokenize(const Post& post, Fields& body) const;
  HttpResponse DescribeModels(const std::string& path) const;
  absl::Status CheckModel(const std::string& model) const;

  Serving& serving_;
  const CallGate& gate_;
  const EngineLimits limits_;
  const std::string model_;
  const std::string root_;
  const std::time_t created_ = std::time(nullptr);
  std::atomic<int64_t> num_unknown_fields_ = 0;
};

}  // namespace kvrelay::openai
