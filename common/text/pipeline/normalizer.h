// The steps that rewrite text before it is split.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "common/text/pipeline/pattern.h"

namespace kvrelay {

// Takes valid UTF-8 to valid UTF-8. Thread-safe.
using Normalizer = std::function<absl::StatusOr<std::string>(std::string_view)>;

Normalizer NfcNormalizer();
Normalizer PrependNormalizer(std::string prefix);
Normalizer ReplaceNormalizer(Pattern pattern, std::string replacement);

absl::StatusOr<std::string> Normalize(std::span<const Normalizer> steps, std::string_view text);

}  // namespace kvrelay
