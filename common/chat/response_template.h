#pragma once

#include <absl/status/statusor.h>

#include <optional>

#include "common/base/model_files.h"
#include "common/chat/formats.h"

namespace kvrelay::chat {

// What a checkpoint says about its own answers.
struct DeclaredFormats {
  std::optional<CallFormat> calls;
  std::optional<ReasoningFormat> reasoning;
};

// Translates the `response_template` of tokenizer_config.json, if there is one. An error names the
// feature that has no counterpart here.
absl::StatusOr<DeclaredFormats> ReadResponseTemplate(const ModelFiles& files);

}  // namespace kvrelay::chat
