// Where a worker's sessions are on disk, and its sole right to that folder.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "common/base/file_lock.h"
#include "common/model/model.h"
#include "decode_service/sessions/record_label.h"

namespace kvrelay {

// The default for a worker that listens there. `command` is its command line. Fails, naming the way
// out, if the user has no state folder that can be written.
absl::StatusOr<DefaultStateDir> FindDefaultStateDir(const std::string& host, int port,
                                                    const std::string& command);

// The sessions that a worker with these options may turn out to have once it knows its model.
std::vector<RecordLabel> ListPossibleSessions(const SessionOptions& options);

// A default folder is named for the worker's port and weights, so that workers on one machine each
// have their own, and find it again. Workers that share both, as they can with port 0, get numbered
// folders. A default folder without sessions goes with this object. Thread-safe.
class StateFolder {
 public:
  // Makes the folder if need be, and keeps other workers out of it.
  static absl::StatusOr<std::unique_ptr<StateFolder>> Open(const SessionOptions& options,
                                                           const Fingerprint& model);
  ~StateFolder();

  const std::filesystem::path& path() const { return path_; }

  // For a session that this worker lacks, asked for by its id or else by its name. Fails if it is
  // in the default folder of a worker that had stopped before this one started. That is probably
  // this very worker with another port or model, whose user must not think that the session is
  // gone.
  absl::Status CheckNotLeftBehind(const SessionKey& key, const std::string& name) const;

 private:
  struct Neighbour {
    std::filesystem::path path;
    std::vector<RecordLabel> labels;
  };

  explicit StateFolder(const std::filesystem::path& path);
  static absl::StatusOr<std::unique_ptr<StateFolder>> Lock(const std::filesystem::path& path);
  static absl::StatusOr<std::unique_ptr<StateFolder>> OpenDefault(const DefaultStateDir& home,
                                                                  const Fingerprint& model);

  const std::filesystem::path path_;
  FileLock lock_;
  bool is_default_ = false;
  std::vector<Neighbour> stopped_;
};

}  // namespace kvrelay
