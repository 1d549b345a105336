// Marked text is an answer's text in which each added token that is markup stands between two bytes
// that UTF-8 never uses. Comparing bytes then tells such a token from text that merely spells it.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "common/chat/formats.h"
#include "common/text/tokenizer.h"

namespace kvrelay::chat {

inline constexpr char kTokenBegins = '\xFE';
inline constexpr char kTokenEnds = '\xFF';

inline bool IsTokenEdge(char byte) { return byte == kTokenBegins || byte == kTokenEnds; }
inline bool IsSpace(char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }

std::string_view Trimmed(std::string_view text);
std::string Unmarked(std::string_view marked);

// The added tokens that some formats use as markup.
class Markers {
 public:
  Markers() = default;
  // With `only_special`, other added tokens are left as text.
  explicit Markers(bool only_special) : only_special_(only_special) {}

  // These return their argument with its texts marked, and remember the tokens in them.
  CallFormat Add(const Tokenizer& tokenizer, CallFormat format);
  ReasoningFormat Add(const Tokenizer& tokenizer, ReasoningFormat format);

  // Appends what ReplyParser::Push() is given to `marked`.
  void Append(Token token, std::string_view text, std::string& marked) const;

  bool Contains(Token token) const { return spellings_.contains(token); }

 private:
  void Mark(const Tokenizer& tokenizer, std::string& text);

  bool only_special_ = false;
  std::map<Token, std::string> spellings_;
};

}  // namespace kvrelay::chat
