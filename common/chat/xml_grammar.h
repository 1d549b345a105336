// The rules for arguments that are written as <parameter=key>value</parameter>. A string stands
// there without quotes or escapes, and any other value as JSON.
#pragma once

#include <absl/status/statusor.h>

#include <string_view>

#include "common/chat/rules.h"

namespace kvrelay::chat {

Rule AnyXmlArguments();

// `schema_json` describes an object. An error names the keyword that cannot be enforced.
absl::StatusOr<Rule> XmlArguments(std::string_view schema_json);

}  // namespace kvrelay::chat
