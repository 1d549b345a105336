#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/format/positions.h"
#include "common/text/tokenizer.h"

namespace kvrelay {

// The bytes [begin, end) of a text.
struct ByteRange {
  size_t begin = 0;
  size_t end = 0;
};

// The bytes that some tokens spell, and which token spells which of them. A character may span
// several tokens, so the bytes need not be valid UTF-8. kNoToken spells nothing.
class TokenText {
 public:
  TokenText(const Tokenizer& tokenizer, std::span<const Token> tokens, bool skip_special_tokens);

  // The text of the tokens that hold a message's `content`. A special token is spelled only where
  // the content has it, since each turn that wrote a part of it chose whether to keep them.
  static TokenText OfContent(const Tokenizer& tokenizer, std::span<const Token> tokens,
                             std::string_view content);

  std::string_view bytes() const { return bytes_; }
  // Where the token at `index` begins. The index after the last token gives the end of the text.
  size_t OffsetOf(int index) const { return offsets_[index]; }
  // The tokens that spell any of these bytes.
  SlotRange TokensOf(ByteRange range) const;

  // The first place of a message's content from `offset` on. Many chat templates trim a content, so
  // it is also looked for without the white space around it.
  std::optional<ByteRange> FindContent(std::string_view content, size_t offset = 0) const;

 private:
  TokenText() = default;

  std::string bytes_;
  std::vector<size_t> offsets_ = {0};
};

// `text` without the white space around it.
std::string_view TrimWhitespace(std::string_view text);

// Like text.find(), but in linear time whatever the two texts are.
size_t FindText(std::string_view text, std::string_view wanted, size_t offset);

}  // namespace kvrelay
