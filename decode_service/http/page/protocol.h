// The routes from which the worker's page learns about workers and requests.
#pragma once

#include "decode_service/http/protocol.h"

namespace kvrelay::http::page {

Protocol Describe();

}  // namespace kvrelay::http::page
