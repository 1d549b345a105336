// Tokenizers saved as vocab.json and merges.txt. Those files do not say how text is split into
// words; the tokenizer's class does, and only GPT-2's way is known here.
#pragma once

#include <absl/status/statusor.h>

#include "common/base/json.h"
#include "common/base/model_files.h"

namespace kvrelay {

// Builds the tokenizer.json that the files in `folder` are equivalent to, without a post-processor.
// `config` is tokenizer_config.json, and gains the class's default special tokens.
absl::StatusOr<Json> ReadVocabAndMerges(const ModelFiles& files, const Json& special_tokens_map,
                                        Json& config);

}  // namespace kvrelay
