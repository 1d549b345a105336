// The C++ client of a decode worker.
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "kvrelay/v1/inference.pb.h"

namespace kvrelay {

struct ClientOptions {
  // The limit on each call, a whole stream included.
  std::optional<std::chrono::milliseconds> timeout;
  // The limit on each target that neither answers nor refuses.
  std::chrono::milliseconds connect_timeout{5'000};
};

// A connection to one decode worker. A call returns the worker's own status code and message.
// Thread-safe, and cheap to copy: copies share the connection.
class Client {
 public:
  // Runs on the calling thread for each piece of a stream. Returning false cancels the request.
  using StreamCallback = std::function<bool(const v1::GenerateStreamResponse&)>;

  // `targets` is "HOST:PORT" or a comma list of them, tried in order until one connects.
  static absl::StatusOr<Client> Connect(std::string_view targets,
                                        const ClientOptions& options = {});

  // The one that connected.
  const std::string& target() const;

  absl::StatusOr<v1::GenerateResponse> Generate(const v1::GenerateRequest& request) const;
  // Returns when the stream ends: with kCancelled if `on_piece` ended it.
  absl::Status GenerateStream(const v1::GenerateRequest& request,
                              const StreamCallback& on_piece) const;

  absl::StatusOr<v1::TokenizeResponse> Tokenize(const v1::TokenizeRequest& request) const;
  absl::StatusOr<v1::DetokenizeResponse> Detokenize(const v1::DetokenizeRequest& request) const;
  absl::StatusOr<v1::GetModelInfoResponse> GetModelInfo() const;
  absl::StatusOr<v1::GetCacheStatsResponse> GetCacheStats() const;

 private:
  class Connection;
  explicit Client(std::shared_ptr<const Connection> connection);

  std::shared_ptr<const Connection> connection_;
};

// Adds a piece of a stream to `response`, which starts empty. After the last piece it is what
// Generate() would have returned, with its choices in the order of their indices.
void MergePiece(const v1::GenerateStreamResponse& piece, v1::GenerateResponse& response);

}  // namespace kvrelay
