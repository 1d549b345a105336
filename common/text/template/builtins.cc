#include "common/text/template/builtins.h"

#include "common/text/template/error.h"

namespace kvrelay::jinja {
namespace {

struct Parameter {
  std::string_view name;
  bool optional;
};

Parameter PopParameter(std::string_view& parameters) {
  const std::string_view word = parameters.substr(0, parameters.find(' '));
  parameters.remove_prefix(std::min(word.size() + 1, parameters.size()));
  return {word.substr(0, word.find('?')), word.ends_with('?')};
}

const Builtin* FindIn(std::span<const Builtin> table, std::string_view name) {
  for (const Builtin& builtin : table) {
    if (builtin.name == name) return &builtin;
  }
  return nullptr;
}

void CheckArguments(const Builtin& builtin, const Arguments& arguments) {
  if (builtin.parameters == "*") return;
  size_t num_matched = 0;
  std::string_view parameters = builtin.parameters;
  for (size_t i = 0; !parameters.empty(); ++i) {
    const Parameter parameter = PopParameter(parameters);
    if (i < arguments.positional.size() || arguments.keywords.Find(parameter.name)) {
      ++num_matched;
    } else if (!parameter.optional) {
      Fail("'", builtin.name, "' needs the argument '", parameter.name, "'");
    }
  }
  if (num_matched != arguments.positional.size() + arguments.keywords.size()) {
    Fail("'", builtin.name, "' takes no arguments other than (", builtin.parameters, ")");
  }
}

}  // namespace

Value Call::Get(size_t i, const Value& fallback) const {
  if (i < arguments.positional.size()) return arguments.positional[i];
  std::string_view parameters = builtin.parameters;
  for (; i > 0; --i) PopParameter(parameters);
  const Value* found = arguments.keywords.Find(PopParameter(parameters).name);
  return found ? *found : fallback;
}

const Builtin* FindBuiltin(BuiltinKind kind, std::string_view name) {
  if (kind == BuiltinKind::kTest) return FindIn(Predicates(), name);
  if (kind == BuiltinKind::kFunction) return FindIn(Functions(), name);
  if (kind == BuiltinKind::kMethod) return FindIn(Methods(), name);
  const Builtin* filter = FindIn(ValueFilters(), name);
  return filter ? filter : FindIn(ListFilters(), name);
}

const Builtin& ExpectBuiltin(BuiltinKind kind, std::string_view name) {
  static constexpr std::string_view kKinds[] = {"filter", "test", "function", "method"};
  const Builtin* builtin = FindBuiltin(kind, name);
  if (!builtin) Unsupported(0, "the ", kKinds[static_cast<int>(kind)], " '", name, "'");
  return *builtin;
}

Value Invoke(Runtime& runtime, const Builtin& builtin, const Value& self,
             const Arguments& arguments) {
  const Runtime::Level level(runtime);
  CheckArguments(builtin, arguments);
  return builtin.function({runtime, self, arguments, builtin});
}

}  // namespace kvrelay::jinja
