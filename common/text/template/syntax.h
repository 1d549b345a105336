// A parsed template.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/text/template/value.h"

namespace kvrelay::jinja {

struct Expression {
  // Each comment says what `text` holds, and after the semicolon what `operands` hold.
  enum Kind {
    kConstant,     // in `constant`: a number, a boolean or None
    kString,       // the string
    kName,         // the name
    kList,         // ; the items
    kTuple,        // ; the items
    kDict,         // ; keys and values in turn
    kAttribute,    // the attribute; the object
    kItem,         // ; the object, the key
    kSlice,        // ; the object, start, stop, step
    kCall,         // ; the callee, the arguments
    kFilter,       // the filter; its subject, the arguments
    kTest,         // the test; its subject, the arguments
    kNot,          // ; the operand
    kSign,         // + or -; the operand
    kBinary,       // the operator; left, right
    kAnd,          // ; left, right
    kOr,           // ; left, right
    kComparison,   // ; two or more, with one of `labels` between each pair
    kConditional,  // ; the value, the condition, perhaps the alternative
    kUnsupported,  // the feature, which is Jinja's but not ours, and fails if it is evaluated
  };

  Kind kind;
  int line;
  std::string text;
  std::vector<Expression> operands;
  // A comparison's operators, or the keywords of the last arguments of a call, filter or test.
  std::vector<std::string> labels;
  Value constant;
  int height = 1;  // The height of the tree below, this node included.
};

struct Statement;
using Block = std::vector<Statement>;

// A target is a name, `namespace.attribute` or a tuple of targets.
using Target = Expression;

// Prints an expression. The template's plain text is a Print of a string.
struct Print {
  Expression value;
};

struct If {
  struct Branch {
    Expression condition;
    Block body;
  };
  std::vector<Branch> branches;
  Block otherwise;
};

struct For {
  Target target;
  Expression source;
  std::optional<Expression> condition;
  Block body;
  Block otherwise;
};

struct Set {
  Target target;
  Expression value;
};

// A block `set`, `filter` or `generation`. The body is rendered into the variable kCaptured; then
// `value`, which is that variable under any filters, goes to `target` or else to the output.
struct Capture {
  static constexpr std::string_view kCaptured = "<body>";
  std::optional<Target> target;
  Expression value;
  Block body;
};

struct MacroDefinition {
  struct Parameter {
    std::string name;
    std::optional<Expression> fallback;
  };
  std::string name;
  std::vector<Parameter> parameters;
  Block body;
};

// How a block ended. As a statement, `break` or `continue`.
enum class Flow { kNext, kBreak, kContinue };

struct Statement {
  std::variant<Print, If, For, Set, Capture, MacroDefinition, Flow> node;
};

struct Program {
  Block body;
  // Names that the top level sets before it reads them. Jinja hides the caller's variables of
  // these names from the very start, also from loops and macros that run earlier.
  std::vector<std::string> hidden_names;
  // The plain text and the string constants.
  std::vector<std::string> literals;
};

}  // namespace kvrelay::jinja
