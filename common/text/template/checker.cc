#include "common/text/template/checker.h"

#include <unordered_set>
#include <utility>

#include "common/text/template/builtins.h"
#include "common/text/template/error.h"

namespace kvrelay::jinja {
namespace {

size_t CountPositional(const Expression& call) {
  return call.operands.size() - 1 - call.labels.size();
}

void CheckCall(BuiltinKind kind, std::string_view name, const Expression& call) {
  Arguments placeholders{std::vector<Value>(CountPositional(call))};
  for (const std::string& keyword : call.labels) placeholders.keywords.Set(keyword, None{});
  CheckArguments(ExpectBuiltin(kind, name, call.line), placeholders, call.line);
}

// Some filters take the name of another filter, or of a test, as a string.
void CheckDelegate(const Expression& filter) {
  const std::string& name = filter.text;
  const bool by_attribute = name == "selectattr" || name == "rejectattr";
  if (!by_attribute && name != "select" && name != "reject" && name != "map") return;
  const size_t position = by_attribute ? 2 : 1;
  if (position > CountPositional(filter)) return;
  const Expression& delegate = filter.operands[position];
  if (delegate.kind != Expression::kString) return;
  ExpectBuiltin(name == "map" ? BuiltinKind::kFilter : BuiltinKind::kTest, delegate.text,
                delegate.line);
}

class Checker {
 public:
  std::vector<std::string> Run(const Block& body) {
    Visit(body, kTop);
    for (const Expression* call : calls_) {
      const std::string& name = call->operands[0].text;
      if (!bound_.contains(name)) CheckCall(BuiltinKind::kFunction, name, *call);
    }
    for (const Expression* name : macro_specials_) {
      if (!bound_.contains(name->text)) Unsupported(name->line, "'", name->text, "' in a macro");
    }
    return std::move(hidden_names_);
  }

 private:
  enum Place { kTop, kTopBranch, kInnerScope };

  void Visit(const Block& block, Place place) {
    for (const Statement& statement : block) {
      std::visit([&](const auto& node) { Visit(node, place); }, statement.node);
    }
  }

  void Visit(Flow, Place) {}
  void Visit(const Print& node, Place place) { Visit(node.value, place); }

  void Visit(const If& node, Place place) {
    const Place inside = place == kTop ? kTopBranch : place;
    for (const If::Branch& branch : node.branches) {
      Visit(branch.condition, place);
      Visit(branch.body, inside);
    }
    Visit(node.otherwise, inside);
  }

  void Visit(const For& node, Place place) {
    Visit(node.source, place);
    Bind(node.target, kInnerScope);
    if (node.condition) Visit(*node.condition, kInnerScope);
    Visit(node.body, kInnerScope);
    Visit(node.otherwise, kInnerScope);
  }

  void Visit(const Set& node, Place place) {
    Visit(node.value, place);
    Bind(node.target, place);
  }

  void Visit(const Capture& node, Place place) {
    Visit(node.body, kInnerScope);
    Visit(node.value, place);
    if (node.target) Bind(*node.target, place);
  }

  void Visit(const MacroDefinition& node, Place place) {
    Bind(node.name, place);
    for (const MacroDefinition::Parameter& parameter : node.parameters) {
      Bind(parameter.name, kInnerScope);
      if (parameter.fallback) Visit(*parameter.fallback, kInnerScope);
    }
    const bool was_in_macro = std::exchange(in_macro_, true);
    Visit(node.body, kInnerScope);
    in_macro_ = was_in_macro;
  }

  void Visit(const Expression& node, Place place) {
    for (const Expression& operand : node.operands) Visit(operand, place);
    const std::string& text = node.text;
    if (node.kind == Expression::kName) {
      if (place != kInnerScope) seen_at_top_.insert(text);
      if (in_macro_ && (text == "varargs" || text == "kwargs" || text == "caller")) {
        macro_specials_.push_back(&node);
      }
    } else if (node.kind == Expression::kFilter) {
      CheckCall(BuiltinKind::kFilter, text, node);
      CheckDelegate(node);
    } else if (node.kind == Expression::kTest) {
      CheckCall(BuiltinKind::kTest, text, node);
    } else if (node.kind == Expression::kCall) {
      const Expression& callee = node.operands[0];
      if (callee.kind == Expression::kAttribute) CheckCall(BuiltinKind::kMethod, callee.text, node);
      if (callee.kind == Expression::kName) calls_.push_back(&node);
    } else if (node.kind == Expression::kBinary && text == "%" &&
               node.operands[0].kind == Expression::kString) {
      Unsupported(node.line, "formatting a string with %");
    }
  }

  void Bind(const Target& target, Place place) {
    if (target.kind == Expression::kName) return Bind(target.text, place);
    if (target.kind == Expression::kAttribute) return Visit(target, place);
    for (const Target& part : target.operands) Bind(part, place);
  }

  void Bind(const std::string& name, Place place) {
    bound_.insert(name);
    if (place != kInnerScope && seen_at_top_.insert(name).second && place == kTop) {
      hidden_names_.push_back(name);
    }
  }

  std::unordered_set<std::string_view> bound_;  // anywhere in the template
  std::unordered_set<std::string_view> seen_at_top_;
  std::vector<std::string> hidden_names_;
  // These are judged at the end, once it is known which names the template binds.
  std::vector<const Expression*> calls_;
  std::vector<const Expression*> macro_specials_;
  bool in_macro_ = false;
};

}  // namespace

Program Check(Block body) {
  std::vector<std::string> hidden_names = Checker().Run(body);
  return {std::move(body), std::move(hidden_names)};
}

}  // namespace kvrelay::jinja
