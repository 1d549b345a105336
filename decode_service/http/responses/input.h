#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "common/text/template/chat.h"
#include "decode_service/http/fields.h"

namespace kvrelay::http::responses {

// Reads `input` as a list of items. A text is one message of the user's.
OrderedJson TakeInputItems(Fields& body);

// The chat that `instructions`, the items of earlier responses and the new items make together.
// Unknown members of the new items are counted in `body`.
absl::StatusOr<std::vector<ChatMessage>> MessagesOf(const std::string& instructions,
                                                    const OrderedJson& earlier_items,
                                                    const OrderedJson& new_items, Fields& body);

}  // namespace kvrelay::http::responses
