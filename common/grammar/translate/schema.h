#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "common/base/json.h"

namespace kvrelay {

// Writes a grammar in EBNF whose every text is JSON that meets `schema`, or refuses a keyword by
// name and place. `path` is the schema's own place, with which those in errors begin.
//
// xgrammar has a converter too, but it ignores or loosens many keywords and combinations in
// silence.
absl::StatusOr<std::string> SchemaToEbnf(const OrderedJson& schema, const std::string& path);

// The same for an object whose properties are written as Qwen's tool calls have them: each is
// "<parameter=NAME>", its value and "</parameter>", on lines of their own.
absl::StatusOr<std::string> XmlParametersToEbnf(const OrderedJson& schema, const std::string& path);

// The same for a value as Gemma 4's tool calls have it: JSON without spaces, whose keys have no
// quotes and whose strings have kBareQuote. `quote` is the expression that matches that.
absl::StatusOr<std::string> BareValueToEbnf(const OrderedJson& schema, const std::string& path,
                                            const std::string& quote);

}  // namespace kvrelay
