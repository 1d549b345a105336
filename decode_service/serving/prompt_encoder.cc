#include "decode_service/serving/prompt_encoder.h"

#include <algorithm>
#include <utility>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/engine/validate.h"

namespace kvrelay {
namespace {

absl::Status AppendRows(const EmbeddingRows& rows, std::vector<Token>& tokens,
                        Embeddings& embeddings) {
  const auto& [values, hidden_size] = rows;
  if (hidden_size < 1 || values.size() % hidden_size != 0 ||
      embeddings.values.size() != embeddings.indices.size() * hidden_size) {
    return InvalidArgument(
        "embeddings need a hidden_size that is the same in every part and divides "
        "their number of values, not ",
        hidden_size, " for ", values.size());
  }
  embeddings.values.insert(embeddings.values.end(), values.begin(), values.end());
  for (size_t row = 0; row < values.size() / hidden_size; ++row) {
    embeddings.indices.push_back(std::ssize(tokens));
    tokens.push_back(kNoToken);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const PromptEncoder>> PromptEncoder::Load(const ModelFiles& files) {
  auto encoder = std::make_shared<PromptEncoder>();
  KVRELAY_ASSIGN_OR_RETURN(encoder->tokenizer_, Tokenizer::Load(files));
  KVRELAY_ASSIGN_OR_RETURN(encoder->chat_template_, ChatTemplate::Load(files));
  if (encoder->chat_template_) {
    encoder->chat_tokenizer_ =
        std::make_shared<ChatTokenizer>(*encoder->tokenizer_, encoder->chat_template_->markup());
    KVRELAY_ASSIGN_OR_RETURN(encoder->chat_format_, ChatFormat::Detect(files, *encoder->tokenizer_,
                                                                       *encoder->chat_template_));
  }
  return encoder;
}

std::shared_ptr<const PromptEncoder> PromptEncoder::WithLimits(const EngineLimits& limits) const {
  auto encoder = std::make_shared<PromptEncoder>(*this);
  encoder->limits_ = limits;
  return encoder;
}

absl::StatusOr<std::vector<Token>> PromptEncoder::EncodeWithin(
    PromptLength length, int64_t size_bytes, int64_t num_before,
    absl::FunctionRef<absl::StatusOr<std::vector<Token>>(int max_tokens)> encode) const {
  if (size_bytes > kMaxTextBytes) {
    return PromptTooLong(
        Cat("the text has ", size_bytes, " bytes, and the limit is ", FormatBytes(kMaxTextBytes)));
  }
  if (length == PromptLength::kAny || !limits_) return encode(kNoTokenLimit);
  const int max_tokens = limits_->max_tokens();
  absl::StatusOr<std::vector<Token>> tokens =
      encode(static_cast<int>(std::max<int64_t>(0, max_tokens - num_before)));
  if (!absl::IsOutOfRange(tokens.status())) return tokens;
  return PromptTooLong(
      Cat("its first ", ValidateLength(int64_t{max_tokens} + 1, *limits_).message()));
}

absl::StatusOr<std::vector<Token>> PromptEncoder::EncodeText(std::string_view text,
                                                             bool add_special_tokens,
                                                             PromptLength length) const {
  return EncodeWithin(length, std::ssize(text), /*num_before=*/0, [&](int max_tokens) {
    return tokenizer_->Encode(text, add_special_tokens, max_tokens);
  });
}

absl::StatusOr<SourcedText> PromptEncoder::RenderChat(const Chat& chat) const {
  if (chat.messages.empty()) return InvalidArgument("chat.messages is empty");
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    if (chat.messages[i].role.empty()) return InvalidArgument("chat.messages[", i, "] has no role");
  }
  if (chat_format_) return chat_format_->Render(chat.messages, chat.options);
  return Error(absl::StatusCode::kFailedPrecondition,
               "this model has no chat template; send the prompt as text or as token ids");
}

absl::StatusOr<std::vector<Token>> PromptEncoder::EncodeRendered(const SourcedText& chat,
                                                                 Position position,
                                                                 PromptLength length) const {
  return EncodeWithin(length, std::ssize(chat.text()), /*num_before=*/0, [&](int max_tokens) {
    return chat_tokenizer_->Encode(chat, position, max_tokens);
  });
}

absl::StatusOr<std::vector<Token>> PromptEncoder::EncodeChat(const Chat& chat,
                                                             PromptLength length) const {
  KVRELAY_ASSIGN_OR_RETURN(const SourcedText prompt, RenderChat(chat));
  return EncodeRendered(prompt, Position::kStartsText, length);
}

absl::StatusOr<std::vector<Token>> PromptEncoder::EncodeAfter(Chat chat, int index,
                                                              PromptLength length) const {
  const std::string marker = RandomId();
  chat.messages[index].content = marker;
  KVRELAY_ASSIGN_OR_RETURN(const SourcedText prompt, RenderChat(chat));
  const size_t place = prompt.text().rfind(marker);
  if (place == std::string::npos) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "the chat template leaves the session's last message out, so nothing can be "
                 "appended after it; resend the chat");
  }
  return EncodeRendered(prompt.From(place + marker.size()), Position::kContinuesText, length);
}

absl::StatusOr<std::string> PromptEncoder::Decode(std::string_view field,
                                                  std::span<const Token> tokens,
                                                  int model_vocab_size,
                                                  bool skip_special_tokens) const {
  constexpr size_t kMaxTokens = 1 << 20;
  if (tokens.size() > kMaxTokens)
    return InvalidArgument(field, " holds ", tokens.size(), " ids, and the limit is ", kMaxTokens);
  KVRELAY_RETURN_IF_ERROR(
      ValidateTokens(field, tokens, std::max(model_vocab_size, tokenizer_->vocab_size())));
  return tokenizer_->Decode(tokens, skip_special_tokens);
}

absl::StatusOr<std::vector<Token>> PromptEncoder::Encode(const Prompt& prompt,
                                                         bool add_special_tokens,
                                                         PromptLength length) const {
  if (const auto* text = std::get_if<std::string>(&prompt)) {
    return EncodeText(*text, add_special_tokens, length);
  }
  if (const auto* tokens = std::get_if<std::vector<Token>>(&prompt)) return *tokens;
  if (const auto* chat = std::get_if<Chat>(&prompt)) return EncodeChat(*chat, length);
  return InvalidArgument("the request has no prompt; set text, token_ids, chat or parts");
}

absl::Status PromptEncoder::AppendText(std::string_view text, PromptLength length,
                                       std::vector<Token>& tokens) const {
  const auto encode = [&](int max_tokens) {
    return tokenizer_->Encode(text, /*add_special_tokens=*/tokens.empty(), max_tokens);
  };
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> encoded,
                           EncodeWithin(length, std::ssize(text), std::ssize(tokens), encode));
  tokens.insert(tokens.end(), encoded.begin(), encoded.end());
  return absl::OkStatus();
}

absl::Status PromptEncoder::AppendPart(const PromptPart& part, PromptLength length,
                                       std::vector<Token>& tokens, Embeddings& embeddings) const {
  if (const auto* text = std::get_if<std::string>(&part)) return AppendText(*text, length, tokens);
  if (const auto* rows = std::get_if<EmbeddingRows>(&part)) {
    return AppendRows(*rows, tokens, embeddings);
  }
  if (const auto* ids = std::get_if<std::vector<Token>>(&part)) {
    tokens.insert(tokens.end(), ids->begin(), ids->end());
    return absl::OkStatus();
  }
  return InvalidArgument("a part of the prompt is empty; set text, token_ids or embeddings");
}

absl::Status PromptEncoder::Append(const Prompt& prompt, PromptLength length, Input& input) const {
  if (const auto* text = std::get_if<std::string>(&prompt)) {
    return AppendText(*text, length, input.tokens);
  }
  if (const auto* parts = std::get_if<std::vector<PromptPart>>(&prompt)) {
    Embeddings embeddings;
    for (const PromptPart& part : *parts) {
      KVRELAY_RETURN_IF_ERROR(AppendPart(part, length, input.tokens, embeddings));
    }
    if (!embeddings.indices.empty()) {
      input.embeddings = std::make_shared<Embeddings>(std::move(embeddings));
    }
    return absl::OkStatus();
  }
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> tokens,
                           Encode(prompt, /*add_special_tokens=*/false, length));
  input.tokens.insert(input.tokens.end(), tokens.begin(), tokens.end());
  return absl::OkStatus();
}

}  // namespace kvrelay
