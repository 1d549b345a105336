#include "decode_service/serving/prompt_encoder.h"

#include <algorithm>
#include <utility>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/engine/validate.h"

namespace kvrelay {

absl::StatusOr<std::shared_ptr<const PromptEncoder>> PromptEncoder::Load(
    const std::filesystem::path& folder) {
  auto encoder = std::make_shared<PromptEncoder>();
  KVRELAY_ASSIGN_OR_RETURN(encoder->tokenizer_, Tokenizer::Load(folder));
  KVRELAY_ASSIGN_OR_RETURN(encoder->chat_template_, ChatTemplate::Load(folder));
  if (encoder->chat_template_) {
    encoder->chat_tokenizer_ =
        std::make_shared<ChatTokenizer>(*encoder->tokenizer_, encoder->chat_template_->markup());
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

absl::StatusOr<SourcedText> PromptEncoder::RenderChat(std::span<const ChatMessage> messages,
                                                      const ChatOptions& options) const {
  if (chat_template_) return chat_template_->Render(messages, options);
  return Error(absl::StatusCode::kFailedPrecondition,
               "this model has no chat template; send the prompt as text or as token ids");
}

absl::StatusOr<SourcedText> PromptEncoder::RenderChat(const v1::Chat& chat) const {
  if (chat.messages().empty()) return InvalidArgument("chat.messages is empty");
  std::vector<ChatMessage> messages;
  for (const v1::ChatMessage& message : chat.messages()) {
    if (message.role().empty()) {
      return InvalidArgument("chat.messages[", messages.size(), "] has no role");
    }
    messages.push_back({message.role(), message.content()});
  }
  return RenderChat(messages, {!chat.has_add_generation_prompt() || chat.add_generation_prompt(),
                               chat.template_variables_json(), chat.parse_control_tokens()});
}

absl::StatusOr<std::vector<Token>> PromptEncoder::EncodeRendered(const SourcedText& chat,
                                                                 Position position,
                                                                 PromptLength length) const {
  return EncodeWithin(length, std::ssize(chat.text()), /*num_before=*/0, [&](int max_tokens) {
    return chat_tokenizer_->Encode(chat, position, max_tokens);
  });
}

absl::StatusOr<std::vector<Token>> PromptEncoder::EncodeChat(const v1::Chat& chat,
                                                             PromptLength length) const {
  KVRELAY_ASSIGN_OR_RETURN(const SourcedText prompt, RenderChat(chat));
  return EncodeRendered(prompt, Position::kStartsText, length);
}

absl::StatusOr<std::vector<Token>> PromptEncoder::EncodeChat(std::span<const ChatMessage> messages,
                                                             const ChatOptions& options,
                                                             PromptLength length) const {
  KVRELAY_ASSIGN_OR_RETURN(const SourcedText prompt, RenderChat(messages, options));
  return EncodeRendered(prompt, Position::kStartsText, length);
}

absl::StatusOr<std::vector<Token>> PromptEncoder::EncodeAfter(const v1::Chat& chat, int index,
                                                              PromptLength length) const {
  const std::string marker = RandomId();
  v1::Chat marked = chat;
  marked.mutable_messages(index)->set_content(marker);
  KVRELAY_ASSIGN_OR_RETURN(const SourcedText prompt, RenderChat(marked));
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

absl::Status PromptEncoder::AppendPart(const v1::PromptPart& part, PromptLength length,
                                       std::vector<Token>& tokens, Embeddings& embeddings) const {
  if (part.has_text()) {
    const auto encode = [&](int max_tokens) {
      return tokenizer_->Encode(part.text(), /*add_special_tokens=*/tokens.empty(), max_tokens);
    };
    KVRELAY_ASSIGN_OR_RETURN(
        const std::vector<Token> encoded,
        EncodeWithin(length, std::ssize(part.text()), std::ssize(tokens), encode));
    tokens.insert(tokens.end(), encoded.begin(), encoded.end());
  } else if (part.has_token_ids()) {
    tokens.insert(tokens.end(), part.token_ids().ids().begin(), part.token_ids().ids().end());
  } else if (part.has_embeddings()) {
    const auto& values = part.embeddings().values();
    const int hidden_size = part.embeddings().hidden_size();
    const size_t num_before = embeddings.indices.size();
    if (hidden_size < 1 || values.size() % hidden_size != 0 ||
        embeddings.values.size() != num_before * hidden_size) {
      return InvalidArgument(
          "embeddings need a hidden_size that is the same in every part and divides "
          "their number of values, not ",
          hidden_size, " for ", values.size());
    }
    embeddings.values.insert(embeddings.values.end(), values.begin(), values.end());
    for (int row = 0; row < values.size() / hidden_size; ++row) {
      embeddings.indices.push_back(std::ssize(tokens));
      tokens.push_back(kNoToken);
    }
  } else {
    return InvalidArgument("a part of the prompt is empty; set text, token_ids or embeddings");
  }
  return absl::OkStatus();
}

absl::Status PromptEncoder::AppendPrompt(const v1::GenerateRequest& proto,
                                         GenerationRequest& request) const {
  const PromptLength length = AllowedLength(request);
  v1::PromptParts single;
  switch (proto.prompt_case()) {
    case v1::GenerateRequest::kText:
      single.add_parts()->set_text(proto.text());
      break;
    case v1::GenerateRequest::kTokenIds:
      *single.add_parts()->mutable_token_ids() = proto.token_ids();
      break;
    case v1::GenerateRequest::kChat: {
      KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> tokens, EncodeChat(proto.chat(), length));
      single.add_parts()->mutable_token_ids()->mutable_ids()->Add(tokens.begin(), tokens.end());
      break;
    }
    case v1::GenerateRequest::kParts:
      break;
    case v1::GenerateRequest::PROMPT_NOT_SET:
      return InvalidArgument("the request has no prompt; set text, token_ids, chat or parts");
  }
  Embeddings embeddings;
  for (const v1::PromptPart& part : (proto.has_parts() ? proto.parts() : single).parts()) {
    KVRELAY_RETURN_IF_ERROR(AppendPart(part, length, request.prompt, embeddings));
  }
  if (!embeddings.indices.empty())
    request.embeddings = std::make_shared<Embeddings>(std::move(embeddings));
  return absl::OkStatus();
}

absl::Status PromptEncoder::SetPrompt(const v1::GenerateRequest& proto,
                                      GenerationRequest& request) const {
  if (proto.resend()) return InvalidArgument("resend needs a session_id");
  if (proto.has_session_revision()) return InvalidArgument("session_revision needs a session_id");
  return AppendPrompt(proto, request);
}

}  // namespace kvrelay
