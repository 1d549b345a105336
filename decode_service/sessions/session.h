#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "common/base/clock.h"
#include "common/engine/snapshot.h"
#include "decode_service/sessions/transcript.h"

namespace kvrelay {

inline constexpr double kMaxTtlSeconds = 1e9;

struct SessionOptions {
  std::filesystem::path state_dir;  // empty for none
  int max_sessions = 10'000;
  // Without a state_dir: the most KV, over all sessions, that tokens cannot rebuild.
  int64_t memory_bytes = int64_t{1} << 30;
  double ttl_seconds = 0;
  // How long a change waits for the one before it.
  Duration patience = std::chrono::seconds(10);
};

class KvFile;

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
};

using SessionPtr = std::shared_ptr<const Session>;

}  // namespace kvrelay
