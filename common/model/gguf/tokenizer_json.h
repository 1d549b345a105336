// Turns a GGUF file's vocabulary back into the files of transformers that it was converted from.
// Errors start with `origin`.
#pragma once

#include <absl/status/statusor.h>

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "common/format/gguf/header.h"

namespace kvrelay::gguf {

absl::StatusOr<nlohmann::json> MakeTokenizerJson(const Header& header, const std::string& origin);

// tokenizer_config.json: the special tokens and the chat templates.
absl::StatusOr<nlohmann::json> MakeTokenizerConfig(const Header& header, const std::string& origin);

// generation_config.json: the first and the end tokens, and the defaults for sampling.
absl::StatusOr<nlohmann::json> MakeGenerationConfig(const Header& header,
                                                    const std::string& origin);

}  // namespace kvrelay::gguf
