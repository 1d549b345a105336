#include "common/text/pipeline/pattern_syntax.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/text/pipeline/unicode.h"

namespace kvrelay {
namespace {

bool IsOneOf(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::find(choices.begin(), choices.end(), text) != choices.end();
}

absl::Status Unsupported(std::string_view construct) {
  return Unimplemented("`", ToValidUtf8(construct), "` is not supported");
}

// The inside of a character class for a general category.
std::string CategoryMembers(std::string_view category) {
  std::string members = Cat("\\p{", category, "}");
  for (const auto [first, last] : RecentMembersOf(category)) {
    members += Cat(ToUtf8(first), "-", ToUtf8(last));
  }
  return members;
}

// Oniguruma folds one character to several, so that "ss" matches "ß"; PCRE2 does not. They agree on
// lists of ASCII words without such pairs, which is what tokenizers use for "'s" and "'ll".
bool FoldsAlike(std::string_view words) {
  const std::string lower = absl::AsciiStrToLower(std::string(words));
  for (const std::string_view pair : {"ss", "st", "ff", "fi", "fl"}) {
    if (lower.find(pair) != std::string::npos) return false;
  }
  return lower.find_first_not_of("abcdefghijklmnopqrstuvwxyz'|[]") == std::string::npos;
}

class Translator {
 public:
  explicit Translator(std::string_view regex) : rest_(regex) {}

  absl::StatusOr<std::string> Run() && {
    while (!rest_.empty()) {
      KVRELAY_RETURN_IF_ERROR(rest_[0] == '\\' ? Escape() : in_class_ ? InClass() : OutsideClass());
    }
    return std::move(output_);
  }

 private:
  // The start of what is left, up to and including `close`.
  std::string_view Through(char close) const {
    return rest_.substr(0, std::min(rest_.find(close), rest_.size()) + 1);
  }

  absl::Status Rewrite(size_t num_bytes, std::string_view replacement) {
    output_ += replacement;
    rest_.remove_prefix(std::min(num_bytes, rest_.size()));
    return absl::OkStatus();
  }

  absl::Status Copy(size_t num_bytes) { return Rewrite(num_bytes, rest_.substr(0, num_bytes)); }

  absl::Status OutsideClass() {
    if (rest_.starts_with("(?") || rest_.starts_with("(*")) return Group();
    if (rest_[0] == '{') return Interval();
    if (rest_[0] != '[') return Copy(1);
    in_class_ = true;
    // These open a POSIX class or an empty one.
    if (IsOneOf(rest_.substr(0, 2), {"[:", "[]"}) || rest_.starts_with("[^]")) {
      return Unsupported(Through(']'));
    }
    return Copy(1);
  }

  absl::Status InClass() {
    // Oniguruma nests and intersects classes; PCRE2 would read the same signs as characters.
    if (rest_[0] == '[' || rest_.starts_with("&&")) return Unsupported(Through(']'));
    in_class_ = rest_[0] != ']';
    return Copy(1);
  }

  absl::Status Group() {
    for (const std::string_view opening : {"(?:", "(?=", "(?!", "(?<=", "(?<!", "(?>"}) {
      if (rest_.starts_with(opening)) return Copy(opening.size());
    }
    const std::string_view group = Through(')');
    if (group.starts_with("(?i:") && FoldsAlike(group.substr(4, group.size() - 5))) return Copy(4);
    return Unsupported(group);
  }

  // "{,n}", "{n}?" and "{n,m}+" mean different things to the two.
  absl::Status Interval() {
    const std::string_view interval = Through('}');
    const std::string_view next = rest_.substr(interval.size(), 1);
    const bool exact = interval.find(',') == std::string_view::npos;
    if (interval.starts_with("{,") || next == "+" || (exact && next == "?")) {
      return Unsupported(Cat(interval, next));
    }
    return Copy(1);
  }

  absl::Status Escape() {
    const char letter = rest_.size() > 1 ? rest_[1] : '\0';
    switch (letter) {
      case 's':  // PCRE2's own \s would take in U+180E.
        return Rewrite(2, "\\p{White_Space}");
      case 'S':
        return Rewrite(2, "\\P{White_Space}");
      case 'd':
      case 'D':
        return Category(rest_.substr(0, 2), "Nd");
      case 'p':
      case 'P': {
        const std::string_view escape = Through('}');
        if (escape.size() < 4 || escape[2] != '{') return Unsupported(rest_.substr(0, 3));
        return Category(escape, escape.substr(3, escape.size() - 4));
      }
      case 'u':
        return Rewrite(6, Cat("\\x{", rest_.substr(2, 4), "}"));
      case 'x':  // Without braces it is a byte to Oniguruma and a character to PCRE2.
        return rest_.starts_with("\\x{") ? Copy(Through('}').size())
                                         : Unsupported(rest_.substr(0, 4));
      case 'f':
      case 'n':
      case 'r':
      case 't':
        return Copy(2);
      default:
        return absl::ascii_isalnum(letter) ? Unsupported(rest_.substr(0, 2)) : Copy(2);
    }
  }

  absl::Status Category(std::string_view escape, std::string_view name) {
    const bool negated = absl::ascii_isupper(escape[1]);
    const bool known = IsOneOf(
        name, {"L", "Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "Nd", "Nl", "No", "P", "S", "Z"});
    if (!known || (negated && in_class_)) return Unsupported(escape);
    const std::string members = CategoryMembers(name);
    return Rewrite(escape.size(), in_class_ ? members : Cat(negated ? "[^" : "[", members, "]"));
  }

  std::string_view rest_;
  std::string output_;
  bool in_class_ = false;
};

}  // namespace

absl::StatusOr<std::string> ToPcre2Syntax(std::string_view regex) {
  return Translator(regex).Run();
}

}  // namespace kvrelay
