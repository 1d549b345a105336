#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/kv/positions.h"
#include "common/text/template/chat_template.h"

namespace kvrelay {

// The messages of a session.
struct Transcript {
  struct Message {
    std::shared_ptr<const ChatMessage> text;  // forks share it
    int first_token = 0;  // where the turn that brought it began, or for an answer, the answer
  };

  static constexpr int kMaxMessages = 1 << 14;

  std::vector<Message> messages;
  // Whether the session's tokens came from rendering these messages and from nothing else.
  bool spells_tokens = true;

  void Add(std::string role, std::string content, int first_token);

  // Forgets the messages that begin at or after this token.
  void Truncate(int num_tokens);
  // Follows an edit that keeps only these tokens. No message is forgotten.
  void Keep(std::span<const SlotRange> kept);

  // Empty if there are no messages.
  std::string ToJson() const;
  static absl::StatusOr<Transcript> FromJson(std::string_view text);
};

}  // namespace kvrelay
