#include "common/text/detokenizer.h"

#include <optional>
#include <string_view>
#include <utility>

#include "common/base/utf8.h"
#include "common/text/pipeline/parts.h"
#include "common/text/tokenizer.h"

namespace kvrelay {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens, bool continues_text)
    : parts_(tokenizer.parts_.get()),
      skip_special_tokens_(skip_special_tokens),
      at_first_token_(!continues_text),
      num_to_strip_(continues_text ? 0 : parts_->decoder.max_stripped) {}

std::string Detokenizer::Push(Token token) {
  const AddedToken* added = skip_special_tokens_ ? parts_->added_tokens.Find(token) : nullptr;
  if (added != nullptr && added->special) return "";
  const std::optional<std::string_view> text = parts_->TextOf(token);
  if (!text) return "";
  unfinished_ += parts_->decoder.BytesOf(*text, std::exchange(at_first_token_, false));
  return Release(unfinished_.size() - UnfinishedUtf8Suffix(unfinished_));
}

std::string Detokenizer::Flush() { return Release(unfinished_.size()); }

std::string Detokenizer::Release(size_t num_bytes) {
  const TokenDecoder& decoder = parts_->decoder;
  const std::string_view bytes(unfinished_.data(), num_bytes);
  std::string text = decoder.byte_fallback ? ToValidUtf8PerByte(bytes) : ToValidUtf8(bytes);
  unfinished_.erase(0, num_bytes);
  for (; num_to_strip_ > 0 && text.starts_with(decoder.stripped); --num_to_strip_) {
    text.erase(0, decoder.stripped.size());
  }
  if (!text.empty()) num_to_strip_ = 0;
  return text;
}

}  // namespace kvrelay
