#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/model_files.h"
#include "common/chat/chat_format.h"
#include "common/engine/limits.h"
#include "common/engine/request.h"
#include "common/text/chat_tokenizer.h"
#include "common/text/template/chat_template.h"
#include "common/text/tokenizer.h"
#include "decode_service/serving/prompt.h"

namespace kvrelay {

// The most text that is tokenised at once.
inline constexpr int64_t kMaxTextBytes = 4 << 20;

// How many tokens a text or a chat may come to.
enum class PromptLength {
  kAny,
  // Tokenising stops, with PromptTooLong(), as soon as the tokens cannot fit one sequence.
  kWithinContext,
};

// A window lets a prompt be longer than the context.
inline PromptLength AllowedLength(const Request& request) {
  return request.window ? PromptLength::kAny : PromptLength::kWithinContext;
}

// Turns the text and the chats of requests into tokens. Immutable and thread-safe.
class PromptEncoder {
 public:
  static absl::StatusOr<std::shared_ptr<const PromptEncoder>> Load(const ModelFiles& files);

  // An encoder that shares this one's tokenizer and template, and knows what fits a sequence.
  // These load before the engine does, so a new encoder has no such limit yet.
  std::shared_ptr<const PromptEncoder> WithLimits(const EngineLimits& limits) const;

  // The text of a control token becomes that token: the caller lays out the whole prompt.
  absl::StatusOr<std::vector<Token>> EncodeText(std::string_view text, bool add_special_tokens,
                                                PromptLength length = PromptLength::kAny) const;

  // The text of a control token in the chat stays text, unless it sets parse_control_tokens.
  absl::StatusOr<std::vector<Token>> EncodeChat(const Chat& chat,
                                                PromptLength length = PromptLength::kAny) const;

  // The tokens that the template writes after the content of the message at `index`.
  // FAILED_PRECONDITION if the template leaves that message out.
  absl::StatusOr<std::vector<Token>> EncodeAfter(Chat chat, int index,
                                                 PromptLength length = PromptLength::kAny) const;

  // `field` names the ids in an error. They may be the model's or the tokenizer's.
  absl::StatusOr<std::string> Decode(std::string_view field, std::span<const Token> tokens,
                                     int model_vocab_size, bool skip_special_tokens) const;

  // For a prompt that is a text, token ids or a chat. `add_special_tokens` applies only to a text.
  absl::StatusOr<std::vector<Token>> Encode(const Prompt& prompt, bool add_special_tokens,
                                            PromptLength length = PromptLength::kAny) const;

  // Adds a prompt of any kind to the tokens of `input`, and sets its embeddings if there are any.
  // A text gets the tokenizer's special tokens only if it begins the sequence.
  absl::Status Append(const Prompt& prompt, PromptLength length, Input& input) const;

  const Tokenizer& tokenizer() const { return *tokenizer_; }
  bool has_chat_template() const { return chat_template_ != nullptr; }
  // Null if the model has no template.
  const ChatFormat* chat_format() const { return chat_format_.get(); }

 private:
  using Position = ChatTokenizer::Position;

  absl::StatusOr<SourcedText> RenderChat(const Chat& chat) const;
  absl::StatusOr<std::vector<Token>> EncodeRendered(const SourcedText& chat, Position position,
                                                    PromptLength length) const;
  absl::Status AppendText(std::string_view text, PromptLength length,
                          std::vector<Token>& tokens) const;
  absl::Status AppendPart(const PromptPart& part, PromptLength length, std::vector<Token>& tokens,
                          Embeddings& embeddings) const;

  // Calls `encode` with the number of tokens that may follow `num_before` others, and puts the
  // failure of a text that is too long into a client's words.
  absl::StatusOr<std::vector<Token>> EncodeWithin(
      PromptLength length, int64_t size_bytes, int64_t num_before,
      absl::FunctionRef<absl::StatusOr<std::vector<Token>>(int max_tokens)> encode) const;

  std::shared_ptr<const Tokenizer> tokenizer_;
  // All three are null if the model has no template.
  std::shared_ptr<const ChatTemplate> chat_template_;
  std::shared_ptr<const ChatTokenizer> chat_tokenizer_;
  std::shared_ptr<const ChatFormat> chat_format_;
  std::optional<EngineLimits> limits_;
};

}  // namespace kvrelay
