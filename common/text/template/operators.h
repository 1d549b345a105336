// Python's operators. Operands of the wrong type, and integers past 64 bits, throw TemplateError.
#pragma once

#include <compare>

#include "common/text/template/runtime.h"

namespace kvrelay::jinja {

bool IsListOrTuple(const Value& value);

bool Equal(Runtime& runtime, const Value& a, const Value& b);
std::partial_ordering Compare(Runtime& runtime, const Value& a, const Value& b);

// `a op b`, where `op` is one of ==, !=, <, <=, >, >=, in and "not in".
bool Holds(Runtime& runtime, const Value& a, std::string_view op, const Value& b);

// `a op b`, where `op` is one of +, -, *, /, //, %, ** and ~.
Value Compute(Runtime& runtime, const Value& a, std::string_view op, const Value& b);

// `op value`, where `op` is + or -.
Value ApplySign(std::string_view op, const Value& value);

// The byte offset of `part` in `text`, or npos. Takes linear time.
size_t FindText(Runtime& runtime, std::string_view text, std::string_view part);

}  // namespace kvrelay::jinja
