#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

struct pcre2_real_code_8;

namespace kvrelay {

// A compiled regular expression or literal. Immutable, thread-safe and cheap to copy. A search does
// not recurse, so no text can overflow the stack.
class Pattern {
 public:
  struct Part {
    std::string_view text;
    bool is_match;
  };

  // `regex` is in the dialect of tokenizer.json; see pattern_syntax.h.
  static absl::StatusOr<Pattern> FromRegex(std::string_view regex);
  static absl::StatusOr<Pattern> FromLiteral(std::string_view literal);

  // Divides `text`, which must be valid UTF-8, into matches and the gaps between them. Fails only
  // if `sink` does, or if the pattern backtracks without bound.
  absl::Status Partition(std::string_view text, absl::FunctionRef<absl::Status(Part)> sink) const;

 private:
  explicit Pattern(std::shared_ptr<const pcre2_real_code_8> code) : code_(std::move(code)) {}

  static absl::StatusOr<Pattern> Compile(std::string_view source, uint32_t options);

  std::shared_ptr<const pcre2_real_code_8> code_;
};

}  // namespace kvrelay
