#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "decode_service/serving/prompt_encoder.h"
#include "decode_service/sessions/transcript.h"

namespace kvrelay {

// What a turn added after its prompt. Both are empty for a turn that generates nothing.
struct TurnOutput {
  std::vector<Token> tokens;
  ChatMessage answer = {"assistant"};  // As the caller got it, without whatever stopped it.
};

// Takes a session's transcript through one turn: call at most one of AddMessages(), AddPlain() and
// Continue(), and then Finish().
class SessionChat {
 public:
  SessionChat(const PromptEncoder& encoder, Transcript transcript)
      : encoder_(encoder), transcript_(std::move(transcript)) {}

  // Adds the messages of `chat`, and turns `tokens` from the session's into the turn's prompt.
  // Returns how many of them, from the first on, it has left alone.
  absl::StatusOr<int> AddMessages(Chat chat, bool generates, PromptLength length,
                                  std::vector<Token>& tokens);
  // For a turn whose prompt, `tokens`, has text, token ids or embeddings after the session's
  // `num_old_tokens`. They join an answer that is still open, up to the first token that ends a
  // message or begins one. The rest are in no message.
  void AddPlain(std::span<const Token> tokens, int num_old_tokens);
  // For a turn without a prompt, whose output ends the last message if that is open, and is
  // otherwise an answer to it. After plain tokens, it is plain too.
  void Continue(std::span<const Token> tokens);

  // `tokens` are the turn's prompt and then its output.
  Transcript Finish(std::span<const Token> tokens, const TurnOutput& output,
                    bool skip_special_tokens) &&;

 private:
  // Where the message lies that this turn's output will end.
  struct Answer {
    int first_token = 0;
    int content_begin = 0;
    ChatMessage so_far = {"assistant"};  // Has content if an earlier turn began the message.
    int so_far_end = 0;                  // Where the tokens of `so_far` end.
    std::optional<int> end;              // Set if the prompt itself ends the message.
  };

  // Notes the turn's tools. Fails if the prompt could not describe them.
  absl::Status TakeTools(const ChatOptions& options);
  // Whether a turn that continues the last message, and adds none, must leave its tokens as they
  // are.
  bool ContinuesTokens(const ChatOptions& options) const;
  // Leaves the last message open at the end of the prompt's `num_tokens`.
  void OpenLastMessage(bool generates, int num_tokens);
  // Places the messages from `first` on. Their framing begins at `framing_start`, and `contents`
  // count from `origin`. Returns where the framing after them begins.
  int Place(size_t first, std::span<const std::optional<SlotRange>> contents, int origin,
            int framing_start);
  // Makes `answer_` the message in which the session's `num_tokens` end, if they end in one.
  bool TakeOpenMessage(int num_tokens, bool of_any_role);
  // All the framing from the last content to an answer's, if `tokens` end in it. Otherwise empty.
  std::vector<Token> FramingUnderWay(std::span<const Token> tokens) const;
  // The special tokens that the template writes between an answer and the next one.
  std::vector<Token> TurnBreaks() const;
  // The text of an answer that ends with `tokens`, including whatever stopped it.
  std::string TextOf(const Answer& answer, std::span<const Token> tokens,
                     bool skip_special_tokens) const;
  // The message that an answer has become, which ends with `tokens` and so with `output`.
  ChatMessage WholeMessage(const Answer& answer, std::span<const Token> tokens,
                           const TurnOutput& output, bool skip_special_tokens) const;
  void AddAnswer(const Answer& answer, std::span<const Token> tokens, const TurnOutput& output,
                 bool skip_special_tokens);

  const PromptEncoder& encoder_;
  Transcript transcript_;
  std::optional<Answer> answer_;
  // Set in a turn with a chat, whose output is parsed: the tools that it may call.
  std::optional<std::vector<Tool>> callable_tools_;
  // For a turn that starts short of its answer's header: all the framing before that answer.
  std::vector<Token> expected_framing_;
};

}  // namespace kvrelay
