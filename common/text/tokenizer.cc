#include "common/text/tokenizer.h"

#include <optional>
#include <utility>

#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/text/detokenizer.h"
#include "common/text/pipeline/encoding.h"
#include "common/text/pipeline/parts.h"

namespace kvrelay {

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Load(const ModelFiles& files) {
  KVRELAY_ASSIGN_OR_RETURN(std::unique_ptr<TokenizerParts> parts, LoadTokenizerParts(files));
  return std::unique_ptr<Tokenizer>(new Tokenizer(std::move(parts)));
}

Tokenizer::Tokenizer(std::unique_ptr<const TokenizerParts> parts) : parts_(std::move(parts)) {}

Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::vector<Token>> Tokenizer::Encode(std::string_view text, bool add_special_tokens,
                                                     int max_tokens) const {
  if (const std::optional<size_t> offset = FindInvalidUtf8(text)) {
    return InvalidArgument("the text is not valid UTF-8 at byte offset ", *offset);
  }
  Encoding encoding(*parts_, max_tokens);
  if (add_special_tokens) KVRELAY_RETURN_IF_ERROR(encoding.AppendTokens(parts_->frame.before));
  KVRELAY_RETURN_IF_ERROR(encoding.AppendText(text));
  if (add_special_tokens) KVRELAY_RETURN_IF_ERROR(encoding.AppendTokens(parts_->frame.after));
  return std::move(encoding).TakeTokens();
}

std::string Tokenizer::Decode(std::span<const Token> tokens, bool skip_special_tokens) const {
  Detokenizer detokenizer(*this, skip_special_tokens, /*continues_text=*/false);
  std::string text;
  for (const Token token : tokens) text += detokenizer.Push(token);
  text += detokenizer.Flush();
  return text;
}

std::string Tokenizer::BytesOf(Token token) const {
  const std::optional<std::string_view> text = parts_->TextOf(token);
  return text ? parts_->decoder.BytesOf(*text, false) : "";
}

bool Tokenizer::IsSpecial(Token token) const {
  const AddedToken* added = parts_->added_tokens.Find(token);
  return added != nullptr && added->special;
}

std::string_view Tokenizer::AddedSpellingOf(Token token) const {
  const AddedToken* added = parts_->added_tokens.Find(token);
  if (added == nullptr) return {};
  return added->spelling;
}

int Tokenizer::vocab_size() const { return parts_->vocab_size; }

std::span<const Token> Tokenizer::eos_tokens() const { return parts_->eos_tokens; }

}  // namespace kvrelay
