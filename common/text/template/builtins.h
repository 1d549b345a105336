// The filters, tests, functions and methods that templates can call.
#pragma once

#include <span>
#include <string>

#include "common/text/template/runtime.h"

namespace kvrelay::jinja {

struct Arguments {
  std::vector<Value> positional;
  Dict keywords;
};

// One call of a builtin, whose arguments fit its parameters.
struct Call {
  // The argument for the builtin's parameter number `i`, by position or keyword.
  Value Get(size_t i, const Value& fallback = None{}) const;

  Runtime& runtime;
  const Value& self;  // What is filtered or tested, or the method's object.
  const Arguments& arguments;
  const Builtin& builtin;
};

struct Builtin {
  std::string_view name;
  // Names with spaces between them; "?" ends an optional one. "*" alone admits any arguments.
  std::string_view parameters;
  Value (*function)(const Call& call);
};

enum class BuiltinKind { kFilter, kTest, kFunction, kMethod };

// Returns nullptr if there is no such builtin.
const Builtin* FindBuiltin(BuiltinKind kind, std::string_view name);

// These two throw TemplateError.
const Builtin& ExpectBuiltin(BuiltinKind kind, std::string_view name);

Value Invoke(Runtime& runtime, const Builtin& builtin, const Value& self,
             const Arguments& arguments);

// The tables of builtins. Each is defined in the file of its name.
std::span<const Builtin> Functions();
std::span<const Builtin> ListFilters();
std::span<const Builtin> Methods();
std::span<const Builtin> Predicates();
std::span<const Builtin> ValueFilters();

}  // namespace kvrelay::jinja
