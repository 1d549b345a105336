#pragma once

#include <utility>

#include "common/text/template/value.h"

namespace kvrelay::jinja {

class Scope;
struct MacroDefinition;

struct Macro {
  const MacroDefinition* definition;
  const Scope* scope = nullptr;  // Where it was defined. Null once that scope has ended.
};

// The variables of the top level, of one round of a loop, of a macro call or of a captured block.
// Setting one never changes an outer scope. `parent` must outlive it.
class Scope {
 public:
  explicit Scope(const Scope* parent, Dict variables = {})
      : parent_(parent), variables_(std::move(variables)) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() {
    for (Macro* macro : macros_) macro->scope = nullptr;
  }

  const Value* Find(std::string_view name) const {
    const Value* found = variables_.Find(name);
    return found || !parent_ ? found : parent_->Find(name);
  }

  void Set(std::string_view name, const Value& value) { variables_.Set(name, value); }

  void Define(std::string_view name, Macro* macro) {
    macro->scope = this;
    macros_.push_back(macro);
    Set(name, macro);
  }

 private:
  const Scope* parent_;
  Dict variables_;
  std::vector<Macro*> macros_;
};

}  // namespace kvrelay::jinja
