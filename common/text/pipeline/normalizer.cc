#include "common/text/pipeline/normalizer.h"

#include <utility>

#include "common/base/status.h"
#include "common/text/pipeline/unicode.h"

namespace kvrelay {

Normalizer NfcNormalizer() { return ToNfc; }

Normalizer PrependNormalizer(std::string prefix) {
  return [prefix = std::move(prefix)](std::string_view text) {
    return text.empty() ? std::string() : Cat(prefix, text);
  };
}

Normalizer ReplaceNormalizer(Pattern pattern, std::string replacement) {
  return [pattern = std::move(pattern), replacement = std::move(replacement)](
             std::string_view text) -> absl::StatusOr<std::string> {
    KVRELAY_ASSIGN_OR_RETURN(const auto parts, pattern.Partition(text));
    std::string replaced;
    for (const Pattern::Part& part : parts) replaced += part.is_match ? replacement : part.text;
    return replaced;
  };
}

absl::StatusOr<std::string> Normalize(std::span<const Normalizer> steps, std::string_view text) {
  std::string normalized(text);
  for (const Normalizer& step : steps) {
    KVRELAY_ASSIGN_OR_RETURN(normalized, step(normalized));
  }
  return normalized;
}

}  // namespace kvrelay
