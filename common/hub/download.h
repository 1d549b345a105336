#pragma once

#include <absl/status/status.h>

#include <string>

#include "common/hub/cache.h"
#include "common/hub/hub.h"
#include "common/hub/remote.h"

namespace kvrelay::hub {

// Puts `file` into the snapshot of `commit`, unless it is there with the right size. Waits for
// anyone who is fetching the same contents, resumes what an earlier try left, and publishes only
// what has the right size and checksum.
absl::Status Download(RemoteRepo& remote, const RemoteFile& file, const RepoCache& cache,
                      const std::string& commit, const HubOptions& options);

}  // namespace kvrelay::hub
