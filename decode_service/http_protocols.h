// The protocols that a decode worker speaks over HTTP.
#pragma once

#include <span>

#include "decode_service/http/protocol.h"

namespace kvrelay {

std::span<const http::Protocol> HttpProtocols();

// Their ErrorShapeFinder. It needs no worker, so it serves while the model loads.
ErrorShape ErrorShapeOf(const HttpRequest& request);

}  // namespace kvrelay
