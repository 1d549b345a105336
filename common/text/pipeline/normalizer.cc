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
    std::string replaced;
    KVRELAY_RETURN_IF_ERROR(pattern.Partition(text, [&](Pattern::Part part) {
      replaced += part.is_match ? replacement : part.text;
      return absl::OkStatus();
    }));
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
