// Values as text, the way Python writes them.
#pragma once

#include <optional>
#include <string>

#include "common/text/template/runtime.h"

namespace kvrelay::jinja {

// str(value). Fails for functions, generators and the like, where Python prints an address.
String ToString(Runtime& runtime, const Value& value);

// The HTML-escaped string, as markup. Markup is left as it is.
String Escape(Runtime& runtime, const String& string);

// The options of json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string_view> indent;
  std::string_view item_separator = ", ";
  std::string_view key_separator = ": ";
};

String ToJson(Runtime& runtime, const Value& value, const JsonStyle& style);

}  // namespace kvrelay::jinja
