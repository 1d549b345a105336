// Reads the sections of tokenizer.json that are a step or a Sequence of steps. Each function takes
// the whole file, and each error names the section and the step.
#pragma once

#include <vector>

#include "common/base/json.h"
#include "common/text/pipeline/parts.h"

namespace kvrelay {

absl::StatusOr<std::vector<Normalizer>> ReadNormalizers(const Json& file);
absl::StatusOr<std::vector<PreTokenizer>> ReadPreTokenizers(const Json& file);
absl::StatusOr<Frame> ReadPostProcessor(const Json& file);
absl::StatusOr<TokenDecoder> ReadDecoder(const Json& file);

}  // namespace kvrelay
