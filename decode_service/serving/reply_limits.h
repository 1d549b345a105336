// Bounds on the output that a worker holds for one caller.
//
// A reply's size is counted in entries: its tokens, the logprob of each, and the likeliest tokens
// listed for each. Holding an entry takes about 10 bytes.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <optional>

#include "decode_service/serving/generate_request.h"

namespace kvrelay {

// The limit for a reply that is not streamed, over all of its prompts and choices.
inline constexpr int kMaxReplyEntries = 1 << 24;
// The limit for the output that a stream's reader has not taken yet.
inline constexpr int kMaxUnreadBytes = 64 << 20;

int EntriesPerToken(std::optional<int> num_logprobs);
// A token whose text is unusually long counts as several entries.
int64_t EntriesOf(const ChoiceStep& step);
absl::Status ValidateReplySize(int64_t num_entries);

// The status that ends a stream which is past kMaxUnreadBytes.
absl::Status ReaderTooSlow();

}  // namespace kvrelay
