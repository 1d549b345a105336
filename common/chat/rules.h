// Writes the parts of xgrammar's structural tags. Texts may be marked.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/base/json_string.h"
#include "common/base/status.h"
#include "common/chat/markers.h"

namespace kvrelay::chat {

// The JSON text of one of xgrammar's formats. Schemas are pasted in, which keeps their keys' order.
using Rule = std::string;

inline std::string ListOf(const std::vector<std::string>& items) {
  std::string list;
  for (const std::string& item : items) list += Cat(list.empty() ? "" : ",", item);
  return Cat("[", list, "]");
}

inline Rule MakeRule(std::string_view type, std::string_view key, std::string_view value,
                     std::string_view more = "") {
  return Cat(R"({"type":")", type, R"(",")", key, "\":", value, more, "}");
}

inline std::string Quoted(std::string_view marked) { return JsonString(Unmarked(marked)); }
inline Rule Exactly(std::string_view marked) {
  return MakeRule("const_string", "value", Quoted(marked));
}
inline Rule Matching(std::string_view regex) {
  return MakeRule("regex", "pattern", JsonString(regex));
}
inline Rule InOrder(const std::vector<Rule>& rules) {
  return MakeRule("sequence", "elements", ListOf(rules));
}
inline Rule OneOf(const std::vector<Rule>& rules) {
  return MakeRule("or", "elements", ListOf(rules));
}
inline Rule Maybe(const Rule& rule) { return MakeRule("optional", "content", rule); }
inline Rule AnyTextWithout(const std::vector<std::string>& quoted) {
  return MakeRule("any_text", "excludes", ListOf(quoted));
}

inline Rule AnyTextBetween(std::string_view begin, std::string_view end) {
  return MakeRule("tag", "content", AnyTextWithout({}),
                  Cat(",\"begin\":", Quoted(begin), ",\"end\":", Quoted(end)));
}

inline Rule OneOrMore(const Rule& rule, std::string_view separator) {
  if (separator.empty()) return MakeRule("plus", "content", rule);
  return InOrder({rule, MakeRule("star", "content", InOrder({Exactly(separator), rule}))});
}

}  // namespace kvrelay::chat
