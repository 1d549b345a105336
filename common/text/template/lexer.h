#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvrelay::jinja {

struct Lexeme {
  enum Kind {
    kText,
    kPrintBegin,  // {{
    kPrintEnd,
    kTagBegin,  // {%
    kTagEnd,
    kName,
    kOperator,
    kString,  // `text` has its escapes resolved
    kInteger,
    kFloat,
    kEnd,
  };
  Kind kind;
  std::string text;
  int line;
};

// Splits a template into lexemes, of which the last is kEnd. White space is trimmed as Jinja does
// with trim_blocks and lstrip_blocks, and comments and one final newline are dropped. Throws
// TemplateError.
std::vector<Lexeme> Lex(std::string_view source);

}  // namespace kvrelay::jinja
