#pragma once

#include <absl/status/status.h>

#include <algorithm>
#include <chrono>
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
#include "decode_service/sessions/ownership.h"
#include "decode_service/sessions/transcript.h"

namespace kvrelay {

inline constexpr double kMaxTtlSeconds = 1e9;

// What a worker that has no --state-dir chooses its folder by. See StateFolder.
struct DefaultStateDir {
  std::filesystem::path root;  // The parent of every worker's folder.
  std::string address;         // Stands for --listen in the folder's name.
  std::string command_hash;    // Tells apart workers that share a model and an address.
};

// The bounds on a worker's stored responses, which count against none of the sessions' limits.
struct ResponseLimits {
  int max_count = 10'000;
  int64_t memory_bytes = 256 << 20;
  double ttl_seconds = 86'400;  // 0 means that they never expire.
};

struct SessionOptions {
  // With neither this nor `default_dir`, sessions are in memory only.
  std::filesystem::path state_dir;
  int max_sessions = 10'000;
  // Without a state directory: the limit, over all sessions, on KV that tokens cannot rebuild.
  int64_t memory_bytes = int64_t{1} << 30;
  double ttl_seconds = 0;
  // How long a call waits for another call's claim on the session to end.
  Duration claim_timeout = std::chrono::seconds(10);
  std::optional<DefaultStateDir> default_dir;
  ResponseLimits responses;
};

class KvFile;

// A stored response is kept, found and moved as a user's session is, but no call on sessions sees
// it. The length of an id tells the two apart, even in a fence or a record that cannot be read.
enum class SessionKind { kUser, kResponse };
inline constexpr size_t kResponseIdLength = 48;

// What a stored response keeps for the protocol that made it.
struct ResponseTexts {
  std::string history;  // The whole conversation, from which a continuation makes its chat.
  std::string reply;    // What a client gets when it asks for the response again.
};

// Expiry uses the wall clock, because a time-to-live runs on through a restart.
inline int64_t NowUnixMillis() {
  using std::chrono::system_clock;
  return std::chrono::floor<std::chrono::milliseconds>(system_clock::now().time_since_epoch())
      .count();
}

// A session exists only for its own tenant, so the tenant is part of its key.
struct SessionKey {
  std::string id;
  Tenant tenant = kNoTenant;

  SessionKind kind() const {
    return id.size() == kResponseIdLength ? SessionKind::kResponse : SessionKind::kUser;
  }
  bool operator==(const SessionKey&) const = default;
  bool operator<(const SessionKey& other) const {
    return std::tie(id, tenant) < std::tie(other.id, other.tenant);
  }
};

// One version of a session. A change makes a new Session, so a reader that holds this one blocks
// nobody.
struct Session {
  std::string id;
  std::string name;
  double ttl_seconds = 0;  // 0 means that it never expires.
  int64_t created_unix_ms = 0;
  int64_t changed_unix_ms = 0;

  std::shared_ptr<const Snapshot> snapshot = std::make_shared<Snapshot>();
  Transcript transcript;
  // The KV on disk. Null without a state directory, or if the tokens can rebuild the KV.
  std::shared_ptr<KvFile> file;

  Tenant tenant = kNoTenant;
  Ownership ownership = {OwnershipState::kOwned};
  int64_t revision = 0;                  // Counts the changes.
  std::vector<std::string> change_keys;  // The idempotency keys of the latest changes.
  // Identifies the call that made the session, so that a retry finds it. Empty if that call had no
  // idempotency key.
  std::string creation_key;
  int creation_index = 0;  // The session's place among those that the call made.
  absl::Status problem;    // The error that calls get if the session is unreadable.
  std::shared_ptr<const ResponseTexts> response;  // Set if it is a stored response with contents.

  SessionKey key() const { return {id, tenant}; }
  bool is_response() const { return id.size() == kResponseIdLength; }
  OwnershipState state() const { return ownership.state; }
  // False for a fence, a tombstone or an unreadable record, which have no tokens and no KV.
  bool has_contents() const { return ownership.has_contents(); }
  // Whether a user's session is listed, and keeps other sessions from taking its name.
  bool has_name() const { return has_contents() || state() == OwnershipState::kUnreadable; }

  // Whether a call with this idempotency key has already made its change.
  bool HasChange(const std::string& key) const { return std::ranges::count(change_keys, key) > 0; }
  void NoteChange(const std::string& key) {
    constexpr size_t kMaxKeys = 256;
    if (!key.empty()) change_keys.push_back(key);
    if (change_keys.size() > kMaxKeys) change_keys.erase(change_keys.begin());
  }
};

// Whether a worker could have made this id. Only such an id is safe in a file's name.
inline bool IsSessionId(const std::string& id) {
  return (id.size() == 32 || id.size() == kResponseIdLength) &&
         id.find_first_not_of("0123456789abcdef") == std::string::npos;
}

using SessionPtr = std::shared_ptr<const Session>;

}  // namespace kvrelay
