#include "common/text/pipeline/pre_tokenizer.h"

#include <absl/strings/str_replace.h>

#include <utility>

#include "common/base/status.h"
#include "common/text/pipeline/byte_alphabet.h"

namespace kvrelay {
namespace {

// Whether two neighbouring parts belong to one word.
bool Joins(SplitBehavior behavior, bool left_is_match, bool right_is_match) {
  switch (behavior) {
    case SplitBehavior::kMergedWithPrevious:
      return !left_is_match && right_is_match;
    case SplitBehavior::kMergedWithNext:
      return left_is_match && !right_is_match;
    case SplitBehavior::kContiguous:
      return left_is_match == right_is_match;
    default:
      return false;
  }
}

// A step that changes each word in place.
template <typename Edit>
PreTokenizer Editing(Edit edit) {
  return [edit = std::move(edit)](Word word, std::vector<Word>& words) {
    edit(word);
    words.push_back(std::move(word));
    return absl::OkStatus();
  };
}

}  // namespace

PreTokenizer SplitPreTokenizer(Pattern pattern, SplitBehavior behavior, bool invert) {
  return [pattern = std::move(pattern), behavior, invert](
             const Word& word, std::vector<Word>& words) -> absl::Status {
    KVRELAY_ASSIGN_OR_RETURN(const auto parts, pattern.Partition(word.text));
    const auto is_match = [&](size_t i) { return parts[i].is_match != invert; };
    for (size_t i = 0; i < parts.size(); ++i) {
      if (behavior == SplitBehavior::kRemoved && is_match(i)) continue;
      Word piece{std::string(parts[i].text),
                 word.starts_text && parts[i].text.data() == word.text.data()};
      while (i + 1 < parts.size() && Joins(behavior, is_match(i), is_match(i + 1))) {
        piece.text += parts[++i].text;
      }
      if (!piece.text.empty()) words.push_back(std::move(piece));
    }
    return absl::OkStatus();
  };
}

PreTokenizer PrefixPreTokenizer(std::string prefix, bool first_word_only) {
  return Editing([prefix = std::move(prefix), first_word_only](Word& word) {
    if (first_word_only && !word.starts_text) return;
    if (!word.text.starts_with(prefix)) word.text.insert(0, prefix);
  });
}

PreTokenizer SpacePreTokenizer(std::string replacement) {
  return Editing([replacement = std::move(replacement)](Word& word) {
    word.text = absl::StrReplaceAll(word.text, {{" ", replacement}});
  });
}

PreTokenizer ByteAlphabetPreTokenizer() {
  return Editing([](Word& word) { word.text = ToByteAlphabet(word.text); });
}

absl::StatusOr<std::vector<Word>> PreTokenize(std::span<const PreTokenizer> steps, Word text) {
  std::vector<Word> words;
  words.push_back(std::move(text));
  for (const PreTokenizer& step : steps) {
    std::vector<Word> next;
    next.reserve(words.size());
    for (Word& word : words) KVRELAY_RETURN_IF_ERROR(step(std::move(word), next));
    words = std::move(next);
  }
  return words;
}

}  // namespace kvrelay
