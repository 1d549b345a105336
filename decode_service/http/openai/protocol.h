#pragma once

#include "decode_service/http/protocol.h"

namespace kvrelay::http::openai {

// The OpenAI-compatible routes, which docs/openai.md describes.
Protocol Describe();

}  // namespace kvrelay::http::openai
