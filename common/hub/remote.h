#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/hub/http.h"
#include "common/hub/hub.h"

namespace kvrelay::hub {

struct RemoteFile {
  std::string name;
  std::string url;
  // Safe to use as a file name.
  std::string etag;
  // A mirror may not report the size.
  std::optional<int64_t> size_bytes;
};

// What the hub says about one file.
struct Lookup {
  std::optional<RemoteFile> file;  // Empty after a 404.
  // Whether the hub itself said that the commit lacks the file. A proxy or a mirror may answer 404
  // for other, temporary reasons.
  bool is_surely_absent = false;
};

// One repository on the hub. Failures worth another try are kUnavailable. Not thread-safe.
class RemoteRepo {
 public:
  // Takes bytes of a file that belong at `offset`.
  using Sink = std::function<absl::Status(int64_t offset, std::string_view bytes)>;

  // `is_cached` says that the cache has a usable snapshot. The first request then gets only one
  // short try.
  RemoteRepo(std::string repo, const HubOptions& options, bool is_cached);

  // Returns the commit that `revision` names now. Retries on failure.
  absl::StatusOr<std::string> ResolveRevision(const std::string& revision);

  // Asks about one file. Retries on failure.
  absl::StatusOr<Lookup> Find(const std::string& commit, const std::string& name);

  // The paths of all files in the commit. Retries on failure.
  absl::StatusOr<std::vector<std::string>> ListFiles(const std::string& commit);

  // Makes one try at reading from `offset` to the end. A server without ranges starts again at 0.
  absl::Status Read(const RemoteFile& file, int64_t offset, const Sink& sink);

  // Reads from the start, and tries again after a failure that is worth it.
  absl::Status ReadWithRetries(const RemoteFile& file, const Sink& sink);

  // Given the status of the latest request, sleeps before the next try and returns true. Returns
  // false if the status is final or the tries are used up.
  bool WaitToRetry(const absl::Status& status, int num_failures);

 private:
  std::string UrlOf(const std::string& revision, const std::string& name) const;
  // Sends a HEAD request. It follows redirects until a response has the header `final_header`, or
  // leads from the hub to a file's storage. The hub's own "x-" headers are kept from hop to hop.
  absl::StatusOr<HttpResponse> Head(HttpClient& http, std::string url,
                                    const std::string& final_header);
  absl::StatusOr<HttpResponse> HeadWithRetries(const std::string& url,
                                               const std::string& final_header);
  absl::Status Refusal(const HttpResponse& response) const;

  std::string repo_;
  HubOptions options_;
  HttpClient http_;
  bool gives_up_quickly_;
  // The latest response, if it said that the server is busy. WaitToRetry() consumes it.
  std::optional<HttpResponse> busy_response_;
};

}  // namespace kvrelay::hub
