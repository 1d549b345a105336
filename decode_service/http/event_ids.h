// The ids of a resumable stream's events. Together they hold all that another worker needs to
// continue the stream. An id is the event's number, and then a mark for each thing that the stream
// has consumed since the event before. The first id also has the origin:
//
//   0,0,0.17;SEED;CREATED;REVISION;REQUEST_ID    choice 0 opens, and gets token 17
//   1,0.4!                                       choice 0 gets token 4, and finishes
//   2
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/base/token.h"

namespace kvrelay::http {

// What the first worker chose for a reply.
struct ReplyOrigin {
  std::string request_id;
  int64_t created = 0;  // In seconds since 1970.
  uint64_t seed = 0;
  int64_t session_revision = 0;
};

struct StreamMark {
  int choice = 0;          // Counted over all prompts.
  Token token = kNoToken;  // kNoToken where the choice opens.
  bool finishes = false;
};

// What a client has received of a stream.
struct ReceivedEvents {
  std::vector<std::string> ids;
  ReplyOrigin origin;  // Set if there are any ids.
  std::vector<StreamMark> marks;
};

std::string FormatEventId(size_t number, std::span<const StreamMark> marks,
                          const ReplyOrigin& origin);

// `ids` must be those of a stream's first events, in order.
absl::StatusOr<ReceivedEvents> ParseEventIds(std::vector<std::string> ids);

}  // namespace kvrelay::http
