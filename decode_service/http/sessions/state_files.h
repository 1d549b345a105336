#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "decode_service/grpc/session_calls.h"
#include "decode_service/http/protocol.h"

namespace kvrelay::http::sessions {

// The size of the files that are waiting.
struct StagedBytes {
  std::mutex mutex;
  std::map<Tenant, int64_t> by_tenant;
  int64_t total = 0;
};

// Exports and imports sessions as state files. A file's header has the checksums of all that
// follows, so each file waits whole in the temporary folder. Thread-safe; calls block.
class StateFiles {
 public:
  // `context` must outlive this.
  StateFiles(const ApiContext& context, const SessionCalls& calls)
      : context_(context), calls_(calls) {}

  // Both are handlers of routes.
  absl::Status Export(const ApiRequest& request, Fields& body) const;
  absl::Status Import(const ApiRequest& request, Fields& body) const;

 private:
  const ApiContext& context_;
  const SessionCalls calls_;
  // It is shared, since a download may outlive this.
  const std::shared_ptr<StagedBytes> staged_bytes_ = std::make_shared<StagedBytes>();
};

}  // namespace kvrelay::http::sessions
