#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>

#include "common/format/state_file.h"
#include "common/kv/pinned_pages.h"
#include "common/kv/snapshot.h"
#include "common/kv/swapped_kv.h"
#include "decode_service/sessions/disk_errors.h"

namespace kvrelay {

// How the message of a DATA_LOSS from a KvFile begins. It tells a peer that no retry will help.
inline constexpr char kKvFileIsDamaged[] = "the session's KV file is damaged";

// A session's KV on disk: a state dict of one sequence, which a session and its forks may share. It
// holds no token ids, since a fork may have cut some of them. The file is deleted with this object,
// unless a session record on disk names it. Thread-safe.
class KvFile final : public SwappedKv {
 public:
  // `read_errors` must outlive every call.
  KvFile(std::filesystem::path path, DiskErrors& read_errors)
      : path_(std::move(path)), read_errors_(read_errors) {}
  ~KvFile() override;

  // Makes the file. For use once, before the object is shared.
  absl::Status Write(const Fingerprint& fingerprint, const Snapshot& snapshot,
                     const PinnedPages& pages);

  // Checks that the file is whole and has the KV of `tokens`. It reads the file only the first
  // time, and must have succeeded before anything is swapped in.
  absl::Status Open(const Fingerprint& fingerprint, std::span<const Token> tokens);
  // DATA_LOSS if the file has changed since.
  absl::Status SwapIn(SlotRange slots, PageLists pages, StateId state,
                      KvStore& store) const override;
  int num_state_tokens() const override {
    return file_ ? file_->manifest().sequences[0].size() : 0;
  }

 private:
  friend class StateDir;

  absl::Status Report(const absl::Status& cause) const;

  const std::filesystem::path path_;
  DiskErrors& read_errors_;
  std::atomic<int> num_records_ = 0;
  std::mutex mutex_;
  std::optional<StateFile> file_;
};

}  // namespace kvrelay
