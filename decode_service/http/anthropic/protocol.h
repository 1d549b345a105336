#pragma once

#include "decode_service/http/protocol.h"

namespace kvrelay::http::anthropic {

// Anthropic's Messages API, which docs/anthropic.md describes.
Protocol Describe();

}  // namespace kvrelay::http::anthropic
