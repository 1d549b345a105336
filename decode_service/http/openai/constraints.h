#pragma once

#include <optional>
#include <string>

#include "common/base/constraint.h"
#include "decode_service/http/fields.h"

namespace kvrelay::http::openai {

struct AskedConstraint {
  std::string field;  // The member of the body that asks for it. Empty if none does.
  std::optional<Constraint> constraint;
};

// Reads the form that the answer must have, as OpenAI, vLLM, SGLang or llama.cpp spells it. The
// grammar compiler checks its contents later.
AskedConstraint ReadConstraint(Fields& body);

}  // namespace kvrelay::http::openai
