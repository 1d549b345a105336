#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "common/model/hub/http.h"
#include "common/model/hub/hub.h"

namespace kvrelay::hub {

struct RemoteFile {
  std::string name;
  std::string url;
  // Safe to use as a file name.
  std::string etag;
  int64_t size_bytes = 0;
};

// One repository on the hub. Failures worth another try are kUnavailable. Not thread-safe.
class RemoteRepo {
 public:
  // Takes bytes of a file that belong at `offset`.
  using Sink = std::function<absl::Status(int64_t offset, std::string_view bytes)>;

  // `is_warm` says that the cache would do, so the first question to the hub gets one short try.
  RemoteRepo(std::string repo, const HubOptions& options, bool is_warm);

  // The commit that `revision` names now. Retries.
  absl::StatusOr<std::string> ResolveRevision(const std::string& revision);

  // Nullopt if the commit has no such file. Retries.
  absl::StatusOr<std::optional<RemoteFile>> Find(const std::string& commit,
                                                 const std::string& name);

  // One try at reading from `offset` to the end. A server without ranges starts again at 0.
  absl::Status Read(const RemoteFile& file, int64_t offset, const Sink& sink);

 private:
  std::string UrlOf(const std::string& revision, const std::string& name) const;
  // Follows redirects until one carries the header `enough`. The hub's own "x-" headers are kept
  // from hop to hop.
  absl::StatusOr<HttpResponse> Head(HttpClient& http, std::string url, const std::string& enough);
  absl::StatusOr<HttpResponse> HeadWithRetries(const std::string& url, const std::string& enough);
  absl::Status Refusal(const HttpResponse& response) const;

  std::string repo_;
  HubOptions options_;
  HttpClient http_;
  bool is_impatient_;
};

// Sleeps before the next try and returns true, unless `status` is final or the tries are used up.
bool WaitToRetry(const absl::Status& status, int num_failures, const HubOptions& options);

}  // namespace kvrelay::hub
