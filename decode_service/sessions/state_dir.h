// Sessions on disk. docs/sessions.md describes the files.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <utility>
#include <vector>

#include "common/engine/engine.h"
#include "decode_service/sessions/disk_errors.h"
#include "decode_service/sessions/kv_file.h"
#include "decode_service/sessions/session.h"
#include "decode_service/sessions/state_folder.h"

namespace kvrelay {

// Reads and writes the records and the KV files in a worker's state directory.
// Thread-safe, given that calls for one session do not overlap.
class StateDir {
 public:
  static absl::StatusOr<std::unique_ptr<StateDir>> Open(const SessionOptions& options,
                                                        const Engine& engine);

  const StateFolder& folder() const { return *folder_; }
  DiskErrors& read_errors() { return read_errors_; }
  DiskErrors& write_errors() { return write_errors_; }

  // Reads every session, and clears away what a crash left. A record that is damaged or of another
  // model stays untouched, and gives a session that is unreadable.
  absl::StatusOr<std::vector<Session>> Load();

  // Writes the KV of `snapshot`, which is in `pages`, to a new file.
  absl::StatusOr<std::shared_ptr<KvFile>> SaveKv(const Snapshot& snapshot,
                                                 const PinnedPages& pages);
  // Each is durable once it has succeeded, and otherwise leaves the record as it was. `previous` is
  // null for a new session.
  absl::Status Save(const Session& session, const Session* previous);
  absl::Status Remove(const Session& session);

 private:
  StateDir(std::unique_ptr<StateFolder> folder, const Engine& engine)
      : folder_(std::move(folder)), engine_(engine) {}

  std::filesystem::path RecordPath(const Session& session) const;
  std::filesystem::path LabelPath(const Session& session) const;
  absl::Status WriteLabel(const Session& session) const;
  // After a failure, `is_in_place` says whether the record has taken its name all the same.
  absl::Status WriteRecord(const Session& session, bool& is_in_place) const;
  void PutBack(const Session& session, const Session* previous) const;

  const std::unique_ptr<StateFolder> folder_;
  const Engine& engine_;
  DiskErrors read_errors_;
  DiskErrors write_errors_;
};

}  // namespace kvrelay
