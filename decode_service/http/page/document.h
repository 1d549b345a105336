#pragma once

#include "common/server/http_server.h"

namespace kvrelay::http::page {

// The worker's page, as one document that holds its style and its script. It is the same for every
// visitor, and gets all of its data from routes that need a key.
HttpResponse Document();

}  // namespace kvrelay::http::page
