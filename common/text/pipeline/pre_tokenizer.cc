#include "common/text/pipeline/pre_tokenizer.h"

#include <absl/strings/str_replace.h>

#include <optional>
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
  return [edit = std::move(edit)](Word word, WordSink sink) {
    edit(word);
    return sink(std::move(word));
  };
}

}  // namespace

PreTokenizer SplitPreTokenizer(Pattern pattern, SplitBehavior behavior, bool invert) {
  return [pattern = std::move(pattern), behavior, invert](const Word& word,
                                                          WordSink sink) -> absl::Status {
    Word piece;
    const auto end_piece = [&] {
      return piece.text.empty() ? absl::OkStatus() : sink(std::exchange(piece, {}));
    };
    std::optional<bool> last_is_match;
    KVRELAY_RETURN_IF_ERROR(pattern.Partition(word.text, [&](Pattern::Part part) {
      const bool is_match = part.is_match != invert;
      if (!last_is_match || !Joins(behavior, *last_is_match, is_match)) {
        KVRELAY_RETURN_IF_ERROR(end_piece());
        piece.starts_text = word.starts_text && part.text.data() == word.text.data();
      }
      last_is_match = is_match;
      if (behavior != SplitBehavior::kRemoved || !is_match) piece.text += part.text;
      return absl::OkStatus();
    }));
    return end_piece();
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

absl::Status PreTokenize(std::span<const PreTokenizer> steps, Word text, WordSink sink) {
  if (steps.empty()) return sink(std::move(text));
  return steps.front()(std::move(text), [&](Word word) {
    return PreTokenize(steps.subspan(1), std::move(word), sink);
  });
}

}  // namespace kvrelay
