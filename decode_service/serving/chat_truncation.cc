#include "decode_service/serving/chat_truncation.h"

#include <algorithm>
#include <vector>

#include "common/engine/validate.h"

namespace kvrelay {
namespace {

// The messages from `first` on, and the system messages before them.
Chat ChatFrom(const Chat& chat, size_t first) {
  Chat rest{.options = chat.options};
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    if (i >= first || chat.messages[i].role == "system") rest.messages.push_back(chat.messages[i]);
  }
  return rest;
}

}  // namespace

void DropOldestTurns(const PromptEncoder& encoder, int context_tokens,
                     std::optional<int> max_output_tokens, Chat& chat) {
  const int room = std::min(max_output_tokens.value_or(context_tokens), context_tokens / 4);
  // Any other fault is left for the caller to meet when it encodes the chat.
  const auto is_too_long = [&](size_t first) {
    const absl::StatusOr<std::vector<Token>> tokens =
        encoder.EncodeChat(ChatFrom(chat, first), PromptLength::kWithinContext);
    return tokens.ok() ? std::ssize(*tokens) + room > context_tokens
                       : IsPromptTooLong(tokens.status());
  };
  std::vector<size_t> turns;
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    if (chat.messages[i].role == "user") turns.push_back(i);
  }
  if (turns.empty() || !is_too_long(0)) return;
  chat = ChatFrom(chat, *std::partition_point(turns.begin(), turns.end() - 1, is_too_long));
}

}  // namespace kvrelay
