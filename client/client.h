// The C++ client of a decode worker.
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>

#include "kvrelay/v1/session.pb.h"

namespace kvrelay {

struct ClientOptions {
  // The time limit for each call, including all of a stream.
  std::optional<std::chrono::milliseconds> timeout;
  // How long to wait for a target that neither answers nor refuses the connection.
  std::chrono::milliseconds connect_timeout{5'000};
  // How long a call keeps retrying the targets after its worker has gone. 0 turns retries off.
  std::chrono::milliseconds retry_timeout{10'000};

  std::string api_key;
  // Any of the files turns TLS on too. Without `tls_ca`, the system's certificates are trusted.
  bool tls = false;
  std::string tls_ca;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_peer_name;  // The name in the workers' certificates, if not the target's host.
};

// The form of a file that Client::SavePrefill() writes.
struct PrefillFormat {
  bool dense = false;
  int page_size = 0;  // 0 means the worker's page size.
  // Takes effect only if it is smaller than the worker's KV type.
  v1::DType dtype = v1::D_TYPE_UNSPECIFIED;
};

// A connection to one of several decode workers. If that worker goes away, calls move to another,
// and streams resume there. Any other failure comes back with the worker's own status code and
// message. Thread-safe, and cheap to copy: copies share the connection.
class Client {
 public:
  // Runs on the calling thread for each piece of a stream. Returning false cancels the request.
  using StreamCallback = std::function<bool(const v1::GenerateStreamResponse&)>;

  // Runs on the calling thread whenever the output has grown, gets all of the output, and may
  // return text or tokens to inject. `injected_end` is the length of the text just after the last
  // injection. Injected tokens have empty logprobs. Returning an error cancels the request.
  using Watcher = std::function<absl::StatusOr<std::optional<v1::Injection>>(
      const v1::Choice& output, size_t injected_end)>;

  // `targets` is "HOST:PORT" or a comma list of them, tried in order until one connects.
  static absl::StatusOr<Client> Connect(std::string_view targets,
                                        const ClientOptions& options = {});

  // The target that is in use now.
  std::string target() const;

  // Another thread may end each of the next three with `cancel`. The status is then kCancelled.
  absl::StatusOr<v1::GenerateResponse> Generate(const v1::GenerateRequest& request,
                                                const std::stop_token& cancel = {}) const;
  // Returns when the stream ends. The status is kCancelled if `on_piece` ended it.
  absl::Status GenerateStream(const v1::GenerateRequest& request, const StreamCallback& on_piece,
                              const std::stop_token& cancel = {}) const;
  // Returns when the output has finished and `watch` has nothing more to inject. Once output has
  // arrived, the call cannot resume on another worker.
  absl::StatusOr<v1::GenerateResponse> Interact(const v1::GenerateRequest& request,
                                                const Watcher& watch,
                                                const std::stop_token& cancel = {}) const;

  absl::StatusOr<v1::CreateSessionResponse> CreateSession(
      const v1::CreateSessionRequest& request) const;
  absl::StatusOr<v1::GetSessionResponse> GetSession(const v1::GetSessionRequest& request) const;
  absl::StatusOr<v1::ListSessionsResponse> ListSessions(
      const v1::ListSessionsRequest& request) const;
  absl::StatusOr<v1::AppendToSessionResponse> AppendToSession(
      const v1::AppendToSessionRequest& request) const;
  absl::StatusOr<v1::ForkSessionResponse> ForkSession(const v1::ForkSessionRequest& request) const;
  absl::StatusOr<v1::EditSessionResponse> EditSession(const v1::EditSessionRequest& request) const;
  absl::StatusOr<v1::DeleteSessionResponse> DeleteSession(
      const v1::DeleteSessionRequest& request) const;

  // Exports and imports stream a state-dict file in bounded memory, on a connection of their own.
  // An exported file appears whole or not at all.
  absl::Status ExportSessions(const v1::ExportSessionsRequest& request,
                              const std::filesystem::path& file) const;
  // The manifest in `open` is ignored; it comes from the file.
  absl::StatusOr<v1::ImportSessionsResponse> ImportSessions(const std::filesystem::path& file,
                                                            const v1::ImportOpen& open) const;
  // Has a prefill worker compute the KV of `tokens`, and saves it as a state dict. This is the only
  // call that works when the target is a prefill worker.
  absl::Status SavePrefill(std::span<const int32_t> tokens, const PrefillFormat& format,
                           const std::filesystem::path& file) const;

  absl::StatusOr<v1::EmbedResponse> Embed(const v1::EmbedRequest& request) const;
  absl::StatusOr<v1::TokenizeResponse> Tokenize(const v1::TokenizeRequest& request) const;
  absl::StatusOr<v1::DetokenizeResponse> Detokenize(const v1::DetokenizeRequest& request) const;
  absl::StatusOr<v1::GetModelInfoResponse> GetModelInfo() const;
  absl::StatusOr<v1::GetCacheStatsResponse> GetCacheStats() const;
  absl::StatusOr<v1::ListWorkersResponse> ListWorkers() const;

 private:
  class Connection;
  explicit Client(std::shared_ptr<Connection> connection);

  std::shared_ptr<Connection> connection_;
};

// Adds a piece of a stream to `response`, which starts empty. After the last piece it is what
// Generate() would have returned, with its choices in the order of their indices.
void MergePiece(const v1::GenerateStreamResponse& piece, v1::GenerateResponse& response);

}  // namespace kvrelay
