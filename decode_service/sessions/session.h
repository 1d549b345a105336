#pragma once

#include <absl/status/status.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "common/base/clock.h"
#include "common/base/tenant.h"
#include "common/kv/snapshot.h"
#include "decode_service/sessions/transcript.h"

namespace kvrelay {

inline constexpr double kMaxTtlSeconds = 1e9;

// What a worker picks its state directory by, if it was given none. See StateFolder.
struct DefaultStateDir {
  std::filesystem::path root;  // the parent of every worker's
  std::string address;         // stands for --listen in the folder's name
  std::string command_hash;    // tells apart workers that share a model and an address
};

struct SessionOptions {
  // With neither this nor `default_dir`, sessions are in memory only.
  std::filesystem::path state_dir;
  int max_sessions = 10'000;
  // In memory only: the most KV, over all sessions, that tokens cannot rebuild.
  int64_t memory_bytes = int64_t{1} << 30;
  double ttl_seconds = 0;
  // How long a change waits for the one before it.
  Duration patience = std::chrono::seconds(10);
  std::optional<DefaultStateDir> default_dir;
};

class KvFile;

// To any other tenant, the session does not exist.
struct SessionKey {
  std::string id;
  Tenant tenant = kNoTenant;

  bool operator==(const SessionKey&) const = default;
  bool operator<(const SessionKey& other) const {
    return std::tie(id, tenant) < std::tie(other.id, other.tenant);
  }
};

// What a session is to this worker, numbered as in peer.proto. It may use only one that it owns.
enum class Standing { kUnknown, kOwned, kArriving, kFenced, kDeleted, kUnreadable };

// A session as one change left it. A later change makes a new one, so holding this holds nobody up.
struct Session {
  std::string id;
  std::string name;
  double ttl_seconds = 0;  // 0 for none
  int64_t created_unix_ms = 0;
  int64_t changed_unix_ms = 0;

  std::shared_ptr<const Snapshot> snapshot = std::make_shared<Snapshot>();
  Transcript transcript;
  // With a state directory, where the KV is kept unless the tokens can rebuild it.
  std::shared_ptr<KvFile> file;

  Tenant tenant = kNoTenant;
  Standing standing = Standing::kOwned;
  int64_t revision = 0;                  // counts its changes
  int64_t epoch = 0;                     // and its takeovers
  std::string ticket;                    // of the takeover that began this epoch
  std::vector<std::string> change_keys;  // the idempotency keys of its last changes
  // Stands for the call that made it, if that had an idempotency key, so that a retry finds it.
  std::string creation_key;
  int creation_index = 0;  // its place among the sessions that the call made
  absl::Status problem;    // what calls on it fail with, if it is unreadable

  SessionKey key() const { return {id, tenant}; }
  // Whether this has its tokens and KV, and is no mere note of where they went.
  bool has_contents() const {
    return standing == Standing::kOwned || standing == Standing::kArriving;
  }
  // Whether it is listed, and keeps other sessions from having its name.
  bool has_name() const { return has_contents() || standing == Standing::kUnreadable; }

  // Whether a call with this key has been here before, and its caller only missed the reply.
  bool HasChange(const std::string& key) const { return std::ranges::count(change_keys, key) > 0; }
  void NoteChange(const std::string& key) {
    constexpr size_t kMaxKeys = 256;
    if (!key.empty()) change_keys.push_back(key);
    if (change_keys.size() > kMaxKeys) change_keys.erase(change_keys.begin());
  }
};

// Whether a worker could have made this id. Only such an id is safe in a file's name.
inline bool IsSessionId(const std::string& id) {
  return id.size() == 32 && id.find_first_not_of("0123456789abcdef") == std::string::npos;
}

using SessionPtr = std::shared_ptr<const Session>;

}  // namespace kvrelay
