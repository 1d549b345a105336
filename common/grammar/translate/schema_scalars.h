// The rules for the strings and numbers of a JSON schema. Each function returns an expression,
// which is empty if no value meets the schema.
#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "common/grammar/translate/ebnf.h"
#include "common/grammar/translate/schema_terms.h"

namespace kvrelay {

enum class ValueStyle {
  kJson,
  kXmlParameter,  // As JSON and then a line break, but a string has no quotes and no escapes.
  kBare,          // As JSON, but a key has no quotes, and a string has kBareQuote and no escapes.
};

// The expression for an object's key, with its colon.
std::string WriteKey(const std::string& name, ValueStyle style);

// These two refer to the rules that every schema's grammar has.
absl::StatusOr<std::string> WriteString(const Conjunction& schema, ValueStyle style,
                                        EbnfRules& rules);
absl::StatusOr<std::string> WriteNumber(const Conjunction& schema, EbnfRules& rules);

// For a schema with enum or const.
absl::StatusOr<std::string> WriteListedValues(const Conjunction& schema, ValueStyle style,
                                              EbnfRules& rules);

}  // namespace kvrelay
