#pragma once

#include <memory>

#include "decode_service/http/responses/output.h"
#include "decode_service/http/writers.h"

namespace kvrelay::http::responses {

std::unique_ptr<BodyWriter> MakeBodyWriter(std::shared_ptr<const ResponseHead> head);
std::unique_ptr<EventWriter> MakeEventWriter(std::shared_ptr<const ResponseHead> head);

}  // namespace kvrelay::http::responses
