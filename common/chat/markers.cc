#include "common/chat/markers.h"

#include <vector>

namespace kvrelay::chat {

std::string_view Trimmed(std::string_view text) {
  while (!text.empty() && IsSpace(text.front())) text.remove_prefix(1);
  while (!text.empty() && IsSpace(text.back())) text.remove_suffix(1);
  return text;
}

std::string Unmarked(std::string_view marked) {
  std::string text(marked);
  std::erase_if(text, IsTokenEdge);
  return text;
}

CallFormat Markers::Add(const Tokenizer& tokenizer, CallFormat format) {
  for (CallPattern& pattern : format.patterns) {
    for (CallStep& step : pattern.steps) Mark(tokenizer, step.text);
  }
  return format;
}

ReasoningFormat Markers::Add(const Tokenizer& tokenizer, ReasoningFormat format) {
  for (std::string* text : {&format.open, &format.close, &format.next_message}) {
    Mark(tokenizer, *text);
  }
  for (std::string& header : format.content_headers) Mark(tokenizer, header);
  return format;
}

void Markers::Mark(const Tokenizer& tokenizer, std::string& text) {
  size_t offset = 0;
  for (const Token token :
       tokenizer.Encode(text, /*add_special_tokens=*/false).value_or(std::vector<Token>())) {
    if (only_special_ && !tokenizer.IsSpecial(token)) continue;
    const std::string_view spelling = tokenizer.AddedSpellingOf(token);
    const size_t begin = text.find(spelling, offset);
    if (Trimmed(spelling).empty() || begin == std::string::npos) continue;
    text.insert(begin + spelling.size(), 1, kTokenEnds);
    text.insert(begin, 1, kTokenBegins);
    offset = begin + spelling.size() + 2;
    spellings_[token] = spelling;
  }
}

void Markers::Append(Token token, std::string_view text, std::string& marked) const {
  const auto found = spellings_.find(token);
  // A token that a stop string has cut is only text.
  if (found == spellings_.end() || !(text.empty() || text.ends_with(found->second))) {
    marked += text;
    return;
  }
  if (!text.empty()) marked += text.substr(0, text.size() - found->second.size());
  marked += kTokenBegins;
  marked += found->second;
  marked += kTokenEnds;
}

}  // namespace kvrelay::chat
