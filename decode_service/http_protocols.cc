#include "decode_service/http_protocols.h"

#include "decode_service/http/anthropic/protocol.h"
#include "decode_service/http/openai/protocol.h"
#include "decode_service/http/page/protocol.h"
#include "decode_service/http/responses/protocol.h"
#include "decode_service/http/router.h"
#include "decode_service/http/sessions/protocol.h"

namespace kvrelay {

std::span<const http::Protocol> HttpProtocols() {
  static const http::Protocol protocols[] = {
      http::anthropic::Describe(), http::openai::Describe(),   http::page::Describe(),
      http::responses::Describe(), http::sessions::Describe(),
  };
  return protocols;
}

ErrorShape ErrorShapeOf(const HttpRequest& request) {
  return http::FindErrorShape(HttpProtocols(), request.path);
}

}  // namespace kvrelay
