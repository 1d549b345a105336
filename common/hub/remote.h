#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "common/hub/http.h"
#include "common/hub/hub.h"

namespace kvrelay::hub {

struct RemoteFile {
  std::string name;
  std::string url;
  // Safe to use as a file name.
  std::string etag;
  // A mirror may not say.
  std::optional<int64_t> size_bytes;
};

// The answer to asking for a file.
struct Lookup {
  std::optional<RemoteFile> file;  // nullopt after a 404
  // Whether the hub itself said that the commit lacks the file. A proxy or a mirror may answer 404
  // for other reasons, which pass.
  bool is_surely_absent = false;
};

// One repository on the hub. Failures worth another try are kUnavailable. Not thread-safe.
class RemoteRepo {
 public:
  // Takes bytes of a file that belong at `offset`.
  using Sink = std::function<absl::Status(int64_t offset, std::string_view bytes)>;

  // `is_cached` says that the cache would do, so the first question to the hub gets one short try.
  RemoteRepo(std::string repo, const HubOptions& options, bool is_cached);

  // The commit that `revision` names now. Retries.
  absl::StatusOr<std::string> ResolveRevision(const std::string& revision);

  // Retries.
  absl::StatusOr<Lookup> Find(const std::string& commit, const std::string& name);

  // One try at reading from `offset` to the end. A server without ranges starts again at 0.
  absl::Status Read(const RemoteFile& file, int64_t offset, const Sink& sink);

  // Sleeps before the next try and returns true, unless `status`, which is that of the latest
  // request, is final or the tries are used up.
  bool WaitToRetry(const absl::Status& status, int num_failures);

 private:
  std::string UrlOf(const std::string& revision, const std::string& name) const;
  // Follows redirects until one carries the header `final_header`, or leads from the hub to where a
  // file is stored. The hub's own "x-" headers are kept from hop to hop.
  absl::StatusOr<HttpResponse> Head(HttpClient& http, std::string url,
                                    const std::string& final_header);
  absl::StatusOr<HttpResponse> HeadWithRetries(const std::string& url,
                                               const std::string& final_header);
  absl::Status Refusal(const HttpResponse& response) const;

  std::string repo_;
  HubOptions options_;
  HttpClient http_;
  bool gives_up_quickly_;
  // The latest response, if it said that the server is busy. WaitToRetry() takes it.
  std::optional<HttpResponse> busy_response_;
};

}  // namespace kvrelay::hub
