// Sessions on disk. docs/sessions.md describes the files.
#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "common/base/file_lock.h"
#include "common/engine/engine.h"
#include "common/state/state_file.h"
#include "decode_service/sessions/session.h"

namespace kvrelay {

// A state dict of one sequence, which a session and its forks may share. The file goes with this
// object unless a record on disk names it. Thread-safe.
class KvFile final : public SavedKv {
 public:
  explicit KvFile(std::filesystem::path path) : path_(std::move(path)) {}
  ~KvFile() override;

  // Checks the file, the first time. It must have succeeded before anything is restored.
  absl::Status Open(const Fingerprint& fingerprint, int num_slots);
  void Restore(SlotRange slots, std::span<const PageId> pages, KvStore& store) const override;

 private:
  friend class StateDir;

  const std::filesystem::path path_;
  std::atomic<int> num_records_ = 0;
  std::mutex mutex_;
  std::optional<StateFile> file_;
};

// Thread-safe, given that calls for one session do not overlap.
class StateDir {
 public:
  // Makes the folder if need be, and keeps other workers out of it.
  static absl::StatusOr<std::unique_ptr<StateDir>> Open(const std::filesystem::path& folder,
                                                        Engine& engine);

  // Reads every session of this model, and clears away what a crash left. Others stay untouched.
  std::vector<Session> Load();

  absl::StatusOr<std::shared_ptr<KvFile>> SaveKv(const Snapshot& snapshot, const PageLoan& pages);
  // Each is durable once it has returned. `previous` is null for a new session.
  absl::Status Save(const Session& session, const Session* previous);
  absl::Status Remove(const Session& session);

 private:
  StateDir(const std::filesystem::path& folder, Engine& engine)
      : folder_(folder), engine_(engine), lock_(folder / "lock") {}

  std::filesystem::path RecordPath(const Session& session) const;

  const std::filesystem::path folder_;
  Engine& engine_;
  FileLock lock_;
};

}  // namespace kvrelay
