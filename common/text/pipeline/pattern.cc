#include "common/text/pipeline/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <string>

#include "common/base/check.h"
#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/text/pipeline/pattern_syntax.h"

namespace kvrelay {
namespace {

template <typename T>
std::unique_ptr<T, void (*)(T*)> Own(T* object, void (*destroy)(T*)) {
  KVRELAY_CHECK(object != nullptr);
  return {object, destroy};
}

PCRE2_SPTR Bytes(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string ErrorText(int error) {
  PCRE2_UCHAR text[256] = {};
  pcre2_get_error_message(error, text, sizeof(text));
  return reinterpret_cast<const char*>(text);
}

// A sound pattern may step back over a whole run a few times, so the limit grows with the text.
uint32_t BacktrackingLimit(std::string_view text) {
  return std::min<uint64_t>(10'000'000 + 16 * uint64_t{text.size()}, UINT32_MAX);
}

}  // namespace

absl::StatusOr<Pattern> Pattern::FromRegex(std::string_view regex) {
  const absl::StatusOr<std::string> source = ToPcre2Syntax(regex);
  absl::StatusOr<Pattern> pattern =
      source.ok() ? Compile(*source, PCRE2_UCP | PCRE2_MULTILINE) : source.status();
  if (!pattern.ok()) return Annotate(pattern.status(), Cat("regular expression `", regex, "`"));
  return pattern;
}

absl::StatusOr<Pattern> Pattern::FromLiteral(std::string_view literal) {
  return Compile(literal, PCRE2_LITERAL);
}

absl::StatusOr<Pattern> Pattern::Compile(std::string_view source, uint32_t options) {
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  pcre2_code* code = pcre2_compile(Bytes(source), source.size(), options | PCRE2_UTF, &error,
                                   &error_offset, nullptr);
  if (code == nullptr) return InvalidArgument(ErrorText(error));
  // Where executable memory is forbidden this fails, and the interpreter does the work.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  return Pattern(Own(code, pcre2_code_free));
}

absl::Status Pattern::Partition(std::string_view text,
                                absl::FunctionRef<absl::Status(Part)> sink) const {
  const auto match = Own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const auto context = Own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  pcre2_set_match_limit(context.get(), BacktrackingLimit(text));
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  // Checking the rest of the text's UTF-8 at every match would take quadratic time.
  uint32_t options = PCRE2_NO_UTF_CHECK;

  size_t covered = 0;
  for (size_t from = 0; !text.empty();) {
    const int result = pcre2_match(code_.get(), Bytes(text), text.size(), from, options,
                                   match.get(), context.get());
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result == PCRE2_ERROR_JIT_STACKLIMIT) {
      options |= PCRE2_NO_JIT;  // The interpreter backtracks on the heap.
      continue;
    }
    if (result < 0) {
      return InvalidArgument("the tokenizer's pattern cannot split this text: ", ErrorText(result));
    }
    const size_t begin = bounds[0];
    const size_t end = bounds[1];
    if (begin > covered)
      KVRELAY_RETURN_IF_ERROR(sink({text.substr(covered, begin - covered), false}));
    // An empty match does not count where the last match ended.
    if (end > covered || from == 0)
      KVRELAY_RETURN_IF_ERROR(sink({text.substr(begin, end - begin), true}));
    covered = end;
    if (end == text.size()) break;
    from = begin < end ? end : end + FirstCharacter(text.substr(end)).size();
  }
  return covered < text.size() ? sink({text.substr(covered), false}) : absl::OkStatus();
}

}  // namespace kvrelay
