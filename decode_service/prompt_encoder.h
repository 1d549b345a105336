#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "common/engine/request.h"
#include "common/text/template/chat_template.h"
#include "common/text/tokenizer.h"
#include "kvrelay/v1/inference.pb.h"

namespace kvrelay {

// The most text that is tokenised at once.
inline constexpr int64_t kMaxTextBytes = 4 << 20;

// Turns the text and the chats of requests into tokens. Immutable and thread-safe.
class PromptEncoder {
 public:
  static absl::StatusOr<std::shared_ptr<const PromptEncoder>> Load(
      const std::filesystem::path& folder);

  absl::StatusOr<std::vector<Token>> EncodeText(std::string_view text,
                                                bool add_special_tokens) const;
  absl::StatusOr<std::string> Render(const v1::Chat& chat) const;
  absl::StatusOr<std::vector<Token>> EncodeChat(const v1::Chat& chat) const;
  absl::StatusOr<std::vector<Token>> EncodeChat(std::span<const ChatMessage> messages,
                                                const ChatOptions& options) const;

  // `field` names the ids in an error. They may be the model's or the tokenizer's.
  absl::StatusOr<std::string> Decode(std::string_view field, std::span<const Token> tokens,
                                     int model_vocab_size, bool skip_special_tokens) const;

  // Adds the prompt of `proto` to the tokens of `request`, and its embeddings if it has any.
  absl::Status AppendPrompt(const v1::GenerateRequest& proto, GenerationRequest& request) const;
  // The same for a request that names no session.
  absl::Status SetPrompt(const v1::GenerateRequest& proto, GenerationRequest& request) const;

  const Tokenizer& tokenizer() const { return *tokenizer_; }
  bool has_chat_template() const { return chat_template_ != nullptr; }

 private:
  absl::Status RequireTemplate() const;
  absl::StatusOr<std::vector<Token>> EncodeRendered(const absl::StatusOr<std::string>& text) const;
  absl::Status AppendPart(const v1::PromptPart& part, std::vector<Token>& tokens,
                          Embeddings& embeddings) const;

  std::unique_ptr<Tokenizer> tokenizer_;
  std::unique_ptr<ChatTemplate> chat_template_;
};

}  // namespace kvrelay
