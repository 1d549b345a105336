// Chooses the folder that holds a worker's sessions, and locks it against other workers.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "common/base/file_lock.h"
#include "common/format/fingerprint.h"
#include "decode_service/sessions/record_label.h"

namespace kvrelay {

// For a worker without --state-dir that listens on `host` and `port`. `command` is its command
// line. Fails if the user has no state folder that can be written.
absl::StatusOr<DefaultStateDir> FindDefaultStateDir(const std::string& host, int port,
                                                    const std::string& command);

// Returns the sessions of every folder that the worker may choose. A default folder's name depends
// on the weights, which a worker that is still loading does not know yet.
std::vector<RecordLabel> ListPossibleSessions(const SessionOptions& options);

// A default folder is named for the worker's port and weights, so that workers on one machine each
// have their own, and find it again. Workers that share both, as they can with port 0, get numbered
// folders. The destructor removes a default folder that has no sessions. Thread-safe.
class StateFolder {
 public:
  // Makes the folder if need be, and keeps other workers out of it.
  static absl::StatusOr<std::unique_ptr<StateFolder>> Open(const SessionOptions& options,
                                                           const Fingerprint& model);
  ~StateFolder();

  const std::filesystem::path& path() const { return path_; }

  // Call this for a session that the worker lacks. It is looked up by `name`, or by its id if that
  // is empty. Fails if the session is in the default folder of a stopped worker. That worker is
  // probably this one with another port or model, and its user must not think that the session is
  // gone.
  absl::Status CheckNotLeftBehind(const SessionKey& key, const std::string& name) const;

 private:
  // The default folder of a worker that was not running when this one started.
  struct StoppedFolder {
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
  std::vector<StoppedFolder> stopped_;
};

}  // namespace kvrelay
