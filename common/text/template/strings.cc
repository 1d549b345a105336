#include "common/text/template/strings.h"

#include "common/text/template/error.h"
#include "common/text/template/operators.h"
#include "common/text/template/unicode.h"

namespace kvrelay::jinja {
namespace {

// The bytes before the first character for which `is_end` holds.
std::string_view Before(std::string_view text, bool (*is_end)(char32_t)) {
  size_t size = 0;
  for (std::string_view rest = text; !rest.empty() && !is_end(PopChar(rest));) {
    size = text.size() - rest.size();
  }
  return text.substr(0, size);
}

std::vector<Value> SplitAtSpace(Runtime& runtime, const String& string, int64_t max_splits) {
  runtime.Spend(string.text.size() / 4);
  std::vector<Value> words;
  for (std::string_view text = StripLeft(string.text); !text.empty();) {
    const std::string_view word = std::ssize(words) == max_splits ? text : Before(text, IsSpace);
    runtime.Append(words, String{word, string.markup});
    text = StripLeft(text.substr(word.size()));
  }
  return words;
}

}  // namespace

String Strip(Runtime& runtime, const String& string, const Value& chars, Ends ends) {
  const auto is_stripped = [&](std::string_view c) {
    runtime.Spend(1);
    if (chars.Is<None>()) return IsSpace(PopChar(c));
    return FindText(runtime, ExpectString(chars), c) != c.npos;
  };
  std::string_view text = string.text;
  while (ends != Ends::kRight && !text.empty() && is_stripped(FirstCharacter(text))) {
    text.remove_prefix(FirstCharacter(text).size());
  }
  while (ends != Ends::kLeft && !text.empty() && is_stripped(LastCharacter(text))) {
    text.remove_suffix(LastCharacter(text).size());
  }
  return {text, string.markup};
}

String ChangeCase(Runtime& runtime, const String& string,
                  std::string (*mapping)(std::string_view)) {
  runtime.Spend(string.text.size() / 2);
  const std::string mapped = mapping(string.text);
  // Case mapping may change the length of non-ASCII characters, so the result gets a single source.
  if (CountCharacters(string.text) != string.text.size()) {
    return {runtime.NewString(mapped, runtime.SourceOf(string.text)).text, string.markup};
  }
  SourcedText out;
  for (std::string_view rest = string.text; !rest.empty();) {
    const SourceMap::Run run = runtime.TakeRun(rest);
    runtime.Append(out, std::string_view{mapped}.substr(out.text().size(), run.text.size()),
                   run.source);
  }
  return {runtime.NewString(out).text, string.markup};
}

String Replace(Runtime& runtime, std::string_view text, std::string_view from, std::string_view to,
               int64_t max_count) {
  SourcedText out;
  for (int64_t count = 0; count != max_count; ++count) {
    size_t offset = FindText(runtime, text, from);
    if (from.empty() && count > 0) {  // It matches once before each character, and at the end.
      offset = text.empty() ? text.npos : FirstCharacter(text).size();
    }
    if (offset == text.npos) break;
    runtime.Spend(1);
    runtime.Append(out, text.substr(0, offset));
    runtime.Append(out, to);
    text.remove_prefix(offset + from.size());
  }
  if (out.text().empty()) return {text};
  runtime.Append(out, text);
  return runtime.NewString(out);
}

std::vector<Value> Split(Runtime& runtime, const String& string, const Value& separator,
                         int64_t max_splits) {
  if (separator.Is<None>()) return SplitAtSpace(runtime, string, max_splits);
  const std::string_view mark = ExpectString(separator);
  if (mark.empty()) Fail("cannot split at an empty separator");
  std::vector<Value> parts;
  for (std::string_view text = string.text;;) {
    const size_t end = std::ssize(parts) == max_splits ? text.npos : FindText(runtime, text, mark);
    runtime.Append(parts, String{text.substr(0, end), string.markup});
    if (end == text.npos) return parts;
    text.remove_prefix(end + mark.size());
  }
}

std::vector<Value> SplitLines(Runtime& runtime, const String& string, bool keep_ends) {
  runtime.Spend(string.text.size() / 4);
  std::vector<Value> lines;
  for (std::string_view text = string.text; !text.empty();) {
    const size_t size = Before(text, IsLineBreak).size();
    const std::string_view rest = text.substr(size);
    const size_t end = size + (rest.empty()               ? 0
                               : rest.starts_with("\r\n") ? 2
                                                          : FirstCharacter(rest).size());
    runtime.Append(lines, String{text.substr(0, keep_ends ? end : size), string.markup});
    text.remove_prefix(end);
  }
  return lines;
}

String Join(Runtime& runtime, std::string_view separator, Items items) {
  runtime.Spend(items.size());
  SourcedText out;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) runtime.Append(out, separator);
    runtime.Append(out, ExpectString(items[i]));
  }
  return runtime.NewString(out);
}

}  // namespace kvrelay::jinja
