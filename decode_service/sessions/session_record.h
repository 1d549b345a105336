// A record is a session without its KV. The session's file and a takeover use the same encoding,
// whose fields docs/sessions.md lists.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>
#include <vector>

#include "decode_service/sessions/session.h"
#include "kernels/kv_store.h"

namespace kvrelay {

struct SessionRecord {
  Session session;      // Its snapshot is empty.
  Snapshot snapshot;    // It has no KV.
  std::string kv_file;  // The name of the file that holds the KV, or empty.
};

// Returns a JSON object of the whole record except the tokens and the KV of the attention sinks.
std::string EncodeFields(const Session& session, const std::string& kv_file);

// `fields` come from EncodeFields(). `sinks` holds the KV of the attention sinks, as floats.
absl::StatusOr<SessionRecord> DecodeRecord(std::string_view fields, std::vector<Token> tokens,
                                           std::string_view sinks, const KvGeometry& geometry);

}  // namespace kvrelay
