#pragma once

#include <string>
#include <vector>

namespace kvrelay {

// A form that generated text must have, as a caller or a chat format states it. GrammarCompiler
// makes a Grammar of it.
struct Constraint {
  enum class Kind {
    kJsonSchema,
    kRegex,
    kChoice,         // One of `choices`, exactly.
    kGrammar,        // In EBNF, as llama.cpp's GBNF spells it.
    kStructuralTag,  // xgrammar's JSON for text with constrained parts, such as tool calls.
  };

  Kind kind = Kind::kJsonSchema;
  std::string text;  // For every kind but kChoice.
  std::vector<std::string> choices;

  bool operator==(const Constraint&) const = default;
};

// What stands on both sides of a string in Gemma 4's tool calls.
inline constexpr char kBareQuote[] = R"(<|"|>)";

// The schema of any JSON object.
inline constexpr char kAnyJsonObject[] = R"({"type":"object"})";

}  // namespace kvrelay
