#include "decode_service/prompt_encoder.h"

#include "common/base/status.h"
#include "common/base/units.h"

namespace kvrelay {

absl::StatusOr<std::shared_ptr<const PromptEncoder>> PromptEncoder::Load(
    const std::filesystem::path& folder) {
  auto encoder = std::make_shared<PromptEncoder>();
  KVRELAY_ASSIGN_OR_RETURN(encoder->tokenizer_, Tokenizer::Load(folder));
  KVRELAY_ASSIGN_OR_RETURN(encoder->chat_template_, ChatTemplate::Load(folder));
  return encoder;
}

absl::StatusOr<std::vector<Token>> PromptEncoder::EncodeText(std::string_view text,
                                                             bool add_special_tokens) const {
  if (std::ssize(text) > kMaxTextBytes) {
    return InvalidArgument("the text has ", text.size(), " bytes, and the limit is ",
                           FormatBytes(kMaxTextBytes));
  }
  return tokenizer_->Encode(text, add_special_tokens);
}

absl::StatusOr<std::vector<Token>> PromptEncoder::EncodeChat(const v1::Chat& chat) const {
  if (!chat_template_) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "this model has no chat template; send the prompt as text or as token ids");
  }
  if (chat.messages().empty()) return InvalidArgument("chat.messages is empty");
  std::vector<ChatMessage> messages;
  for (const v1::ChatMessage& message : chat.messages()) {
    if (message.role().empty()) {
      return InvalidArgument("chat.messages[", messages.size(), "] has no role");
    }
    messages.push_back({message.role(), message.content()});
  }
  const ChatOptions options{!chat.has_add_generation_prompt() || chat.add_generation_prompt(),
                            chat.template_variables_json()};
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, chat_template_->Render(messages, options));
  // A template writes its own BOS.
  return EncodeText(text, /*add_special_tokens=*/false);
}

absl::StatusOr<std::vector<Token>> PromptEncoder::EncodePrompt(
    const v1::GenerateRequest& request) const {
  switch (request.prompt_case()) {
    case v1::GenerateRequest::kText:
      return EncodeText(request.text(), /*add_special_tokens=*/true);
    case v1::GenerateRequest::kChat:
      return EncodeChat(request.chat());
    case v1::GenerateRequest::kTokenIds:
      return std::vector<Token>(request.token_ids().ids().begin(), request.token_ids().ids().end());
    case v1::GenerateRequest::PROMPT_NOT_SET:
      break;
  }
  return InvalidArgument("the request has no prompt; set text, token_ids or chat");
}

}  // namespace kvrelay
