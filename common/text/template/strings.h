// The operations of Python's str that both methods and filters need. They throw TemplateError.
#pragma once

#include "common/text/template/runtime.h"

namespace kvrelay::jinja {

enum class Ends { kLeft, kRight, kBoth };

// Removes any of `chars`, or white space if that is None.
String Strip(Runtime& runtime, const String& string, const Value& chars, Ends ends);

// Applies one of the case mappings of unicode.h.
String ChangeCase(Runtime& runtime, const String& string, std::string (*mapping)(std::string_view));

// A negative `max_count` or `max_splits` sets no limit.
String Replace(Runtime& runtime, std::string_view text, std::string_view from, std::string_view to,
               int64_t max_count);
// A `separator` of None splits at runs of white space.
std::vector<Value> Split(Runtime& runtime, const String& string, const Value& separator,
                         int64_t max_splits);
std::vector<Value> SplitLines(Runtime& runtime, const String& string, bool keep_ends);

// The items must be strings.
String Join(Runtime& runtime, std::string_view separator, Items items);

}  // namespace kvrelay::jinja
