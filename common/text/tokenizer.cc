#include "common/text/tokenizer.h"

#include <optional>
#include <utility>

#include "common/base/status.h"
#include "common/text/detokenizer.h"
#include "common/text/pipeline/parts.h"
#include "common/text/utf8.h"

namespace kvrelay {
namespace {

// Appends the tokens of normalised text that holds no added token.
absl::Status EncodePlain(const TokenizerParts& parts, Word text, std::vector<Token>& tokens) {
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<Word> words,
                           PreTokenize(parts.pre_tokenizers, std::move(text)));
  for (const Word& word : words) parts.bpe.Encode(word.text, tokens);
  return absl::OkStatus();
}

// Appends the tokens of a stretch between the added tokens that are matched in raw text.
absl::Status EncodeStretch(const TokenizerParts& parts, const Segment& stretch,
                           std::vector<Token>& tokens) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, Normalize(parts.normalizers, stretch.text));
  for (const Segment& segment : parts.added_tokens.SplitNormalized(text)) {
    if (segment.token) {
      tokens.push_back(*segment.token);
    } else {
      Word plain{std::string(segment.text), stretch.starts_text && segment.starts_text};
      KVRELAY_RETURN_IF_ERROR(EncodePlain(parts, std::move(plain), tokens));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Load(const std::filesystem::path& folder) {
  KVRELAY_ASSIGN_OR_RETURN(std::unique_ptr<TokenizerParts> parts, LoadTokenizerParts(folder));
  return std::unique_ptr<Tokenizer>(new Tokenizer(std::move(parts)));
}

Tokenizer::Tokenizer(std::unique_ptr<const TokenizerParts> parts) : parts_(std::move(parts)) {}

Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::vector<Token>> Tokenizer::Encode(std::string_view text,
                                                     bool add_special_tokens) const {
  if (const std::optional<size_t> offset = FindInvalidUtf8(text)) {
    return InvalidArgument("the text is not valid UTF-8 at byte offset ", *offset);
  }
  const Frame& frame = parts_->frame;
  std::vector<Token> tokens;
  if (add_special_tokens) tokens = frame.before;
  for (const Segment& segment : parts_->added_tokens.SplitRaw(text)) {
    if (segment.token) {
      tokens.push_back(*segment.token);
    } else {
      KVRELAY_RETURN_IF_ERROR(EncodeStretch(*parts_, segment, tokens));
    }
  }
  if (add_special_tokens) tokens.insert(tokens.end(), frame.after.begin(), frame.after.end());
  return tokens;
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

int Tokenizer::vocab_size() const { return parts_->vocab_size; }

std::span<const Token> Tokenizer::eos_tokens() const { return parts_->eos_tokens; }

}  // namespace kvrelay
