#include "common/text/template/evaluator.h"

#include "common/text/template/access.h"
#include "common/text/template/builtins.h"
#include "common/text/template/error.h"
#include "common/text/template/format.h"
#include "common/text/template/loop.h"
#include "common/text/template/operators.h"
#include "common/text/template/scope.h"

namespace kvrelay::jinja {
namespace {

class Evaluator {
 public:
  explicit Evaluator(Runtime& runtime) : runtime_(runtime) {}

  int line() const { return line_; }

  Flow Run(const Block& block, Scope& scope, SourcedText& out) {
    const Runtime::Level level(runtime_);
    for (const Statement& statement : block) {
      const Flow flow =
          std::visit([&](const auto& node) { return Run(node, scope, out); }, statement.node);
      if (flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

 private:
  Flow Run(Flow flow, Scope&, SourcedText&) { return flow; }

  Flow Run(const Print& node, Scope& scope, SourcedText& out) {
    runtime_.Append(out, ToString(runtime_, Evaluate(node.value, scope)).text);
    return Flow::kNext;
  }

  Flow Run(const If& node, Scope& scope, SourcedText& out) {
    for (const If::Branch& branch : node.branches) {
      if (IsTrue(Evaluate(branch.condition, scope))) return Run(branch.body, scope, out);
    }
    return Run(node.otherwise, scope, out);
  }

  Flow Run(const For& node, Scope& scope, SourcedText& out) {
    Loop::Condition condition;
    if (node.condition) {
      condition = [&](const Value& item) {
        Scope inner(&scope);
        Assign(node.target, item, inner);
        return IsTrue(Evaluate(*node.condition, inner));
      };
    }
    const Value source = Evaluate(node.source, scope);
    Loop* loop = runtime_.New(Loop(Iterate(runtime_, source), std::move(condition)));
    bool completed_a_round = false;  // In Jinja, a round that is cut short leaves `else` to run.
    while (const std::optional<Value> item = loop->Next()) {
      Scope inner(&scope);
      inner.Set("loop", loop);
      Assign(node.target, *item, inner);
      const Flow flow = Run(node.body, inner, out);
      if (flow == Flow::kBreak) break;
      completed_a_round |= flow == Flow::kNext;
    }
    PutBack(source, loop->Finish());
    if (completed_a_round) return Flow::kNext;
    Scope inner(&scope);
    return Run(node.otherwise, inner, out);
  }

  Flow Run(const Set& node, Scope& scope, SourcedText&) {
    Assign(node.target, Evaluate(node.value, scope), scope);
    return Flow::kNext;
  }

  Flow Run(const Capture& node, Scope& scope, SourcedText& out) {
    Scope inner(&scope);
    SourcedText body;
    if (const Flow flow = Run(node.body, inner, body); flow != Flow::kNext) return flow;
    inner.Set(Capture::kCaptured, runtime_.NewString(body));
    const Value value = Evaluate(node.value, inner);
    if (node.target) {
      Assign(*node.target, value, scope);
    } else {
      runtime_.Append(out, ExpectString(value));
    }
    return Flow::kNext;
  }

  Flow Run(const MacroDefinition& node, Scope& scope, SourcedText&) {
    scope.Define(node.name, runtime_.New(Macro{&node}));
    return Flow::kNext;
  }

  void Assign(const Target& target, const Value& value, Scope& scope) {
    runtime_.Spend(1);
    if (target.kind == Expression::kName) return scope.Set(target.text, value);
    if (target.kind == Expression::kAttribute) {
      const Value owner = Evaluate(target.operands[0], scope);
      if (!owner.Is<Namespace*>()) FailExpected("a namespace to set an attribute of", owner);
      return owner.Object<Namespace>()->attributes.Set(target.text, value);
    }
    const Items items = Iterate(runtime_, value);
    if (items.size() != target.operands.size()) {
      Fail("cannot unpack ", items.size(), " values into ", target.operands.size(), " names");
    }
    for (size_t i = 0; i < items.size(); ++i) Assign(target.operands[i], items[i], scope);
  }

  Value Evaluate(const Expression& node, const Scope& scope) {
    const Runtime::Level level(runtime_);
    line_ = node.line;
    switch (node.kind) {
      case Expression::kConstant:
        return node.constant;
      case Expression::kString:
        return String{node.text};
      case Expression::kName:
        return LookUp(node.text, scope);
      case Expression::kAnd:
      case Expression::kOr:
        return EvaluateLogic(node, scope);
      case Expression::kConditional:
        return EvaluateConditional(node, scope);
      case Expression::kComparison:
        return EvaluateComparison(node, scope);
      case Expression::kUnsupported:
        Unsupported(0, node.text);
      default:
        return EvaluateStrict(node, scope);
    }
  }

  Value LookUp(std::string_view name, const Scope& scope) const {
    if (const Value* found = scope.Find(name)) return *found;
    if (const Builtin* function = FindBuiltin(BuiltinKind::kFunction, name)) return function;
    if (num_open_macros_ > 0 && (name == "varargs" || name == "kwargs" || name == "caller")) {
      Unsupported(0, "'", name, "' in a macro");
    }
    return Undefined{name};
  }

  Value EvaluateLogic(const Expression& node, const Scope& scope) {
    const Value left = Evaluate(node.operands[0], scope);
    const bool decided = IsTrue(left) == (node.kind == Expression::kOr);
    return decided ? left : Evaluate(node.operands[1], scope);
  }

  Value EvaluateConditional(const Expression& node, const Scope& scope) {
    const size_t chosen = IsTrue(Evaluate(node.operands[1], scope)) ? 0 : 2;
    return chosen < node.operands.size() ? Evaluate(node.operands[chosen], scope) : Undefined{};
  }

  bool EvaluateComparison(const Expression& node, const Scope& scope) {
    Value left = Evaluate(node.operands[0], scope);
    for (size_t i = 0; i < node.labels.size(); ++i) {
      const Value right = Evaluate(node.operands[i + 1], scope);
      if (!Holds(runtime_, left, node.labels[i], right)) return false;
      left = right;
    }
    return true;
  }

  // The kinds that need all of their operands.
  Value EvaluateStrict(const Expression& node, const Scope& scope) {
    std::vector<Value> operands;
    operands.reserve(node.operands.size());
    for (const Expression& operand : node.operands) operands.push_back(Evaluate(operand, scope));
    line_ = node.line;
    if (node.kind == Expression::kCall) return CallValue(operands[0], ArgumentsOf(node, operands));
    return Combine(node, operands);
  }

  Value Combine(const Expression& node, Items operands) {
    switch (node.kind) {
      case Expression::kList:
        return runtime_.NewSequence(operands);
      case Expression::kTuple:
        return runtime_.NewSequence(operands, Sequence::kTuple);
      case Expression::kDict:
        return MakeDict(operands);
      case Expression::kAttribute:
        return GetAttribute(runtime_, operands[0], node.text);
      case Expression::kItem:
        return GetItem(runtime_, operands[0], operands[1]);
      case Expression::kSlice:
        return Slice(runtime_, operands[0], operands[1], operands[2], operands[3]);
      case Expression::kFilter:
        return Apply(BuiltinKind::kFilter, node.text, operands[0], ArgumentsOf(node, operands));
      case Expression::kTest:
        return Apply(BuiltinKind::kTest, node.text, operands[0], ArgumentsOf(node, operands));
      case Expression::kNot:
        return !IsTrue(operands[0]);
      case Expression::kSign:
        return ApplySign(node.text, operands[0]);
      default:
        return Compute(runtime_, operands[0], node.text, operands[1]);
    }
  }

  const Dict* MakeDict(Items keys_and_values) {
    Dict dict;
    for (size_t i = 0; i < keys_and_values.size(); i += 2) {
      SetKey(runtime_, dict, keys_and_values[i], keys_and_values[i + 1]);
    }
    return runtime_.NewDict(std::move(dict));
  }

  static Arguments ArgumentsOf(const Expression& node, Items operands) {
    const Items keyword_values = operands.last(node.labels.size());
    Arguments arguments;
    arguments.positional.assign(operands.begin() + 1, operands.end() - keyword_values.size());
    for (size_t i = 0; i < keyword_values.size(); ++i) {
      arguments.keywords.Set(node.labels[i], keyword_values[i]);
    }
    return arguments;
  }

  Value Apply(BuiltinKind kind, std::string_view name, const Value& self,
              const Arguments& arguments) {
    return Invoke(runtime_, ExpectBuiltin(kind, name), self, arguments);
  }

  Value CallValue(const Value& callee, const Arguments& arguments) {
    if (const Macro* macro = callee.Object<const Macro>()) return CallMacro(*macro, arguments);
    if (const Method* method = callee.If<Method>()) {
      return Apply(BuiltinKind::kMethod, method->name, *method->self, arguments);
    }
    if (const Undefined* missing = callee.If<Undefined>(); missing && IsMutator(missing->name)) {
      Fail("'", missing->name,
           "' cannot be called: as in transformers, a template may not change a list or a dict");
    }
    const Builtin* function = callee.Object<const Builtin>();
    if (!function) FailExpected("something to call", callee);
    return Invoke(runtime_, *function, None{}, arguments);
  }

  String CallMacro(const Macro& macro, const Arguments& arguments) {
    const MacroDefinition& definition = *macro.definition;
    if (!macro.scope) Fail("the macro '", definition.name, "' is called outside its block");
    const int line = line_;
    Scope scope(macro.scope);
    BindParameters(definition, arguments, scope);
    SourcedText out;
    ++num_open_macros_;
    Run(definition.body, scope, out);
    --num_open_macros_;
    line_ = line;
    return runtime_.NewString(out);
  }

  void BindParameters(const MacroDefinition& macro, const Arguments& arguments, Scope& scope) {
    runtime_.Spend(macro.parameters.size());
    std::vector<const MacroDefinition::Parameter*> omitted;
    for (size_t i = 0; i < macro.parameters.size(); ++i) {
      const std::string& name = macro.parameters[i].name;
      const Value* given = i < arguments.positional.size() ? &arguments.positional[i]
                                                           : arguments.keywords.Find(name);
      scope.Set(name, given ? *given : Undefined{name});
      if (!given) omitted.push_back(&macro.parameters[i]);
    }
    if (macro.parameters.size() - omitted.size() !=
        arguments.positional.size() + arguments.keywords.size()) {
      Fail("the macro '", macro.name, "' is given an argument that it does not take");
    }
    for (const MacroDefinition::Parameter* parameter : omitted) {
      if (parameter->fallback) scope.Set(parameter->name, Evaluate(*parameter->fallback, scope));
    }
  }

  Runtime& runtime_;
  int line_ = 1;
  int num_open_macros_ = 0;
};

}  // namespace

SourcedText Execute(Runtime& runtime, const Program& program, const Dict& variables) {
  Scope scope(nullptr, variables);
  for (const std::string& name : program.hidden_names) scope.Set(name, Undefined{name});
  Evaluator evaluator(runtime);
  SourcedText out;
  try {
    evaluator.Run(program.body, scope, out);
  } catch (const TemplateError& error) {
    throw TemplateError{error.message, evaluator.line(), error.code};
  }
  return out;
}

}  // namespace kvrelay::jinja
