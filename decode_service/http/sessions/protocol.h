#pragma once

#include "decode_service/http/protocol.h"

namespace kvrelay::http::sessions {

// The routes under /v1/sessions, which docs/http-sessions.md describes.
Protocol Describe();

}  // namespace kvrelay::http::sessions
