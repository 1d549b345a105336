#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/format/positions.h"
#include "common/text/template/chat_template.h"
#include "common/text/tokenizer.h"

namespace kvrelay {

// The content of `message` as one text, with a line break between its parts.
std::string ContentAsText(const ChatMessage& message);

inline bool HasReasoningOrCalls(const ChatMessage& message) {
  return (message.reasoning && !message.reasoning->empty()) || !message.tool_calls.empty();
}

// The messages of a session, and where each lies in the session's tokens. "Framing" is what the
// chat template writes between two contents: the end of one message and the header of the next.
//
// The tokens are the truth. Whatever is cut out of them is cut out of the messages too.
struct Transcript {
  struct Message {
    std::shared_ptr<const ChatMessage> text;  // Forks share it.
    int first_token = 0;                      // Where the framing before its content begins.
    // The tokens that hold its content, and an answer's reasoning and calls with their markup. A
    // chat from a file may not say; see FindContents().
    std::optional<SlotRange> content;
  };

  static constexpr int kMaxMessages = 1 << 14;

  std::vector<Message> messages;
  // Whether the tokens came from rendering these messages and from nothing else. They may stop
  // short of the end of that rendering.
  bool spells_tokens = true;
  // From this token on there is only framing, which the next chat turn may write anew.
  std::optional<int> framing_start;
  // Whether the tokens end with the header of an answer, so that what follows is that answer.
  bool awaits_answer = false;
  // The option with which the messages were encoded.
  bool parse_control_tokens = false;
  // Identifies the tools that the tokens describe. Empty if there are none.
  std::string tools_digest;

  void Add(ChatMessage message, int first_token, std::optional<SlotRange> content_tokens);

  // For each message, the tokens from its `first_token` up to the next one that differs.
  std::vector<SlotRange> Turns(int num_tokens) const;

  // Searches `tokens` for each message whose place is not known. If it is not found, its place
  // stays unknown.
  void FindContents(std::span<const Token> tokens, const Tokenizer& tokenizer);

  // Both follow an edit of the session, whose `tokens` are those before the edit. A message keeps
  // the text of the tokens that stay, and goes if none does. An answer loses all its calls if any
  // token of them is cut.
  void Truncate(int num_kept, std::span<const Token> tokens, const Tokenizer& tokenizer);
  void Keep(std::span<const SlotRange> kept_ranges, std::span<const Token> tokens,
            const Tokenizer& tokenizer);

  // Empty for a session that holds no part of a chat.
  std::string ToJson() const;
  static absl::StatusOr<Transcript> FromJson(std::string_view text);
};

}  // namespace kvrelay
