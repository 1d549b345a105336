#include "decode_service/serving/reply_limits.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/units.h"

namespace kvrelay {

int EntriesPerToken(std::optional<int> num_logprobs) {
  return num_logprobs ? 2 + *num_logprobs : 1;
}

int64_t EntriesOf(const ChoiceStep& step) {
  constexpr int kTextBytesPerEntry = 16;
  std::optional<int> num_logprobs;
  if (step.logprobs) num_logprobs = static_cast<int>(step.logprobs->top.size());
  return std::max<int64_t>(EntriesPerToken(num_logprobs),
                           std::ssize(step.text) / kTextBytesPerEntry);
}

absl::Status ValidateReplySize(int64_t num_entries) {
  if (num_entries <= kMaxReplyEntries) return absl::OkStatus();
  return InvalidArgument("the reply would be too large: max_tokens times n times the prompts, and ",
                         "with logprobs times (logprobs + 2), comes to ", num_entries,
                         ", and the limit is ", kMaxReplyEntries,
                         "; lower one of them, or stream the reply");
}

absl::Status ReaderTooSlow() {
  return Error(absl::StatusCode::kResourceExhausted, "the reader fell more than ",
               FormatBytes(kMaxUnreadBytes), " behind the stream; read faster, or ask for less");
}

}  // namespace kvrelay
