#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "common/hub/cache.h"
#include "common/hub/hub.h"
#include "common/hub/remote.h"

namespace kvrelay::hub {

// Downloads files into one snapshot. It makes no request for a file that is known to be absent, or
// that still has the size which the hub reported.
class FileFetcher {
 public:
  FileFetcher(RemoteRepo& remote, const RepoCache& cache, std::string commit,
              const HubOptions& options);

  // Returns false if the commit has no such file.
  absl::StatusOr<bool> Fetch(const std::string& name);

  // Notes which files are absent. Call it only after success, so that a model which was refused is
  // asked about again next time.
  void Finish();

 private:
  RemoteRepo& remote_;
  const RepoCache& cache_;
  const std::string commit_;
  const HubOptions& options_;
  std::vector<std::string> absent_;
  std::vector<std::string> unanswered_;  // Files with a 404 that is not the hub's EntryNotFound.
};

// Both fail with NOT_FOUND: if the snapshot lacks the file, and if it has one whose size is no
// longer what the hub reported.
absl::Status CheckPresent(const RepoCache& cache, const std::string& commit,
                          const std::string& name);
absl::Status CheckSize(const RepoCache& cache, const std::string& commit, const std::string& name);

}  // namespace kvrelay::hub
