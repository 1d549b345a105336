#include "common/text/template/analyzer.h"

#include <unordered_set>
#include <utility>

namespace kvrelay::jinja {
namespace {

class Analyzer {
 public:
  Program Run(Block body) && {
    Visit(body, kTop);
    return {std::move(body), std::move(hidden_names_), std::move(literals_)};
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
    Visit(node.body, kInnerScope);
  }

  void Visit(const Expression& node, Place place) {
    for (const Expression& operand : node.operands) Visit(operand, place);
    if (node.kind == Expression::kName && place != kInnerScope) seen_at_top_.insert(node.text);
    if (node.kind == Expression::kString) literals_.push_back(node.text);
  }

  void Bind(const Target& target, Place place) {
    if (target.kind == Expression::kName) return Bind(target.text, place);
    if (target.kind == Expression::kAttribute) return Visit(target, place);
    for (const Target& part : target.operands) Bind(part, place);
  }

  void Bind(const std::string& name, Place place) {
    if (place != kInnerScope && seen_at_top_.insert(name).second && place == kTop) {
      hidden_names_.push_back(name);
    }
  }

  std::unordered_set<std::string_view> seen_at_top_;
  std::vector<std::string> hidden_names_;
  std::vector<std::string> literals_;
};

}  // namespace

Program Analyze(Block body) { return Analyzer().Run(std::move(body)); }

}  // namespace kvrelay::jinja
