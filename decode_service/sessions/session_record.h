// A session without its KV, as its file and a takeover both hold it. docs/sessions.md has the
// fields.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>
#include <vector>

#include "decode_service/sessions/session.h"
#include "kernels/kv_store.h"

namespace kvrelay {

struct SessionRecord {
  Session session;    // without its snapshot
  Snapshot snapshot;  // without its KV
  std::string kv_file;
  bool names_factors = false;  // whether its fields say which LongRoPE factors the KV has
};

// A JSON object of all but its tokens and the KV of its sinks.
std::string EncodeFields(const Session& session, const std::string& kv_file);

// `sinks` are floats.
absl::StatusOr<SessionRecord> DecodeRecord(std::string_view fields, std::vector<Token> tokens,
                                           std::string_view sinks, const KvGeometry& geometry);

}  // namespace kvrelay
