#include "common/text/template/expression_parser.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "common/text/template/error.h"

namespace kvrelay::jinja {
namespace {

// From the loosest to the tightest. All group to the left, also **.
constexpr std::array<std::string_view, 4> kBinaryOperators[] = {
    {"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
constexpr std::string_view kComparisons[] = {"==", "!=", "<", "<=", ">", ">=", "in"};

void AddOperand(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > ExpressionParser::kMaxHeight) {
    FailAt(parent.line, "an expression chains more than ", ExpressionParser::kMaxHeight,
           " operations; split it");
  }
  parent.operands.push_back(std::move(operand));
}

template <typename Number>
Number ReadNumber(const Lexeme& lexeme) {
  Number number;
  const std::string& text = lexeme.text;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) {
    FailAt(lexeme.line, "the number ", text, " does not fit in 64 bits");
  }
  return number;
}

}  // namespace

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : parser_(parser) {
  if (++parser.nesting_ > kMaxNesting) {
    FailAt(parser.line_, "blocks and brackets nest more than ", kMaxNesting, " levels deep");
  }
}

const Lexeme& ExpressionParser::Peek(size_t offset) const {
  return lexemes_[std::min(position_ + offset, lexemes_.size() - 1)];
}

const Lexeme& ExpressionParser::Take() {
  const Lexeme& lexeme = Peek();
  ++position_;
  line_ = lexeme.line;
  return lexeme;
}

bool ExpressionParser::At(std::string_view word, size_t offset) const {
  const Lexeme& lexeme = Peek(offset);
  return (lexeme.kind == Lexeme::kName || lexeme.kind == Lexeme::kOperator) && lexeme.text == word;
}

bool ExpressionParser::Accept(std::string_view word) {
  if (!At(word)) return false;
  Take();
  return true;
}

void ExpressionParser::Expect(std::string_view word) {
  if (!Accept(word)) FailUnexpected(Cat("'", word, "'"));
}

const Lexeme& ExpressionParser::Expect(Lexeme::Kind kind, std::string_view description) {
  if (Peek().kind != kind) FailUnexpected(description);
  return Take();
}

void ExpressionParser::FailUnexpected(std::string_view wanted) const {
  FailAt(Peek().line, "expected ", wanted, ", found '", Peek().text, "'");
}

bool ExpressionParser::HasNextItem(size_t num_read, std::string_view closing) {
  if (num_read > 0 && !At(closing) && !Accept(",")) FailUnexpected(Cat("',' or '", closing, "'"));
  return !Accept(closing);
}

template <typename... Operands>
Expression ExpressionParser::Node(Expression::Kind kind, std::string_view text,
                                  Operands... operands) const {
  Expression node{kind, line_, std::string(text)};
  (AddOperand(node, std::move(operands)), ...);
  return node;
}

Expression ExpressionParser::Constant(const Value& value) const {
  return {.kind = Expression::kConstant, .line = line_, .constant = value};
}

Expression ExpressionParser::ParseTuple(Expression (ExpressionParser::*item)()) {
  Expression first = (this->*item)();
  if (!At(",")) return first;
  Expression tuple = Node(Expression::kTuple, "", std::move(first));
  while (Accept(",") && !At(")") && Peek().kind != Lexeme::kTagEnd &&
         Peek().kind != Lexeme::kPrintEnd) {
    AddOperand(tuple, (this->*item)());
  }
  return tuple;
}

Expression ExpressionParser::ParseTarget() {
  const Nesting nesting(*this);
  if (Accept("(")) {
    Expression tuple = ParseTuple(&ExpressionParser::ParseTarget);
    Expect(")");
    return tuple;
  }
  Expression name = ParseName();
  if (name.kind != Expression::kName) FailAt(line_, "a constant cannot be assigned to");
  if (!Accept(".")) return name;
  return Node(Expression::kAttribute, Expect(Lexeme::kName, "an attribute").text, std::move(name));
}

Expression ExpressionParser::ParseExpression() {
  const Nesting nesting(*this);
  Expression value = ParseOr();
  while (Accept("if")) {
    value = Node(Expression::kConditional, "", std::move(value), ParseOr());
    if (Accept("else")) AddOperand(value, ParseExpression());
  }
  return value;
}

Expression ExpressionParser::ParseOr() {
  Expression left = ParseAnd();
  while (Accept("or")) left = Node(Expression::kOr, "", std::move(left), ParseAnd());
  return left;
}

Expression ExpressionParser::ParseAnd() {
  Expression left = ParseNot();
  while (Accept("and")) left = Node(Expression::kAnd, "", std::move(left), ParseNot());
  return left;
}

Expression ExpressionParser::ParseNot() {
  if (!Accept("not")) return ParseComparison();
  const Nesting nesting(*this);
  return Node(Expression::kNot, "", ParseNot());
}

Expression ExpressionParser::ParseComparison() {
  Expression chain = Node(Expression::kComparison, "", ParseBinary(0));
  while (true) {
    if (At("not") && At("in", 1)) {
      Take();
      chain.labels.push_back("not " + Take().text);
    } else if (std::any_of(std::begin(kComparisons), std::end(kComparisons),
                           [&](std::string_view op) { return At(op); })) {
      chain.labels.push_back(Take().text);
    } else {
      return std::move(chain.labels.empty() ? chain.operands[0] : chain);
    }
    AddOperand(chain, ParseBinary(0));
  }
}

Expression ExpressionParser::ParseBinary(size_t precedence) {
  if (precedence == std::size(kBinaryOperators)) return ParseFiltered();
  const auto& operators = kBinaryOperators[precedence];
  Expression left = ParseBinary(precedence + 1);
  while (std::any_of(operators.begin(), operators.end(), [&](auto op) { return At(op); })) {
    left = Node(Expression::kBinary, Take().text, std::move(left));
    AddOperand(left, ParseBinary(precedence + 1));
  }
  return left;
}

Expression ExpressionParser::ParseFiltered() {
  Expression value = ParseSigned();
  while (At("|") || At("is")) {
    value = Take().text == "|" ? ParseFilter(std::move(value)) : ParseTest(std::move(value));
  }
  return value;
}

Expression ExpressionParser::ParseSigned() {
  if (!At("-") && !At("+")) return ParsePostfix(ParsePrimary());
  const Nesting nesting(*this);
  const std::string& sign = Take().text;
  return Node(Expression::kSign, sign, ParseSigned());
}

Expression ExpressionParser::ParsePostfix(Expression subject) {
  while (true) {
    if (Accept("[")) {
      subject = ParseSubscript(std::move(subject));
    } else if (Accept("(")) {
      subject = ParseArguments(Node(Expression::kCall, "", std::move(subject)));
    } else if (!Accept(".")) {
      return subject;
    } else if (Peek().kind == Lexeme::kInteger) {
      subject = Node(Expression::kItem, "", std::move(subject), ParseNumber());
    } else {
      const std::string& name = Expect(Lexeme::kName, "an attribute").text;
      subject = Node(Expression::kAttribute, name, std::move(subject));
    }
  }
}

Expression ExpressionParser::ParseSubscript(Expression subject) {
  Expression node = Node(Expression::kItem, "", std::move(subject));
  AddOperand(node, At(":") ? Constant(None{}) : ParseExpression());
  if (At(":")) {
    node.kind = Expression::kSlice;
    while (node.operands.size() < 4) {
      AddOperand(node, Accept(":") && !At(":") && !At("]") ? ParseExpression() : Constant(None{}));
    }
  }
  Expect("]");
  return node;
}

Expression ExpressionParser::ParseFilter(Expression subject) {
  const std::string& name = Expect(Lexeme::kName, "a filter").text;
  Expression filter = Node(Expression::kFilter, name, std::move(subject));
  if (Accept("(")) return ParseArguments(std::move(filter));
  return filter;
}

Expression ExpressionParser::ParseTest(Expression subject) {
  const bool negated = Accept("not");
  const std::string& name = Expect(Lexeme::kName, "a test").text;
  Expression test = Node(Expression::kTest, name, std::move(subject));
  const Lexeme::Kind next = Peek().kind;
  if (Accept("(")) {
    test = ParseArguments(std::move(test));
  } else if (next == Lexeme::kString || next == Lexeme::kInteger || next == Lexeme::kFloat ||
             At("[") || At("{") ||
             (next == Lexeme::kName && !At("else") && !At("or") && !At("and"))) {
    AddOperand(test, ParsePostfix(ParsePrimary()));  // as in `n is divisibleby 3`
  }
  if (negated) return Node(Expression::kNot, "", std::move(test));
  return test;
}

Expression ExpressionParser::ParseArguments(Expression call) {
  while (HasNextItem(call.operands.size() - 1, ")")) {
    if (At("*") || At("**")) {
      const std::string feature = "unpacking arguments with " + Take().text;
      ParseExpression();
      AddOperand(call, Node(Expression::kUnsupported, feature));
      continue;
    }
    if (Peek().kind == Lexeme::kName && At("=", 1)) {
      call.labels.push_back(Take().text);
      Take();
    } else if (!call.labels.empty()) {
      FailUnexpected("another keyword argument");
    }
    AddOperand(call, ParseExpression());
  }
  return call;
}

Expression ExpressionParser::ParsePrimary() {
  if (Peek().kind == Lexeme::kName) return ParseName();
  if (Peek().kind == Lexeme::kInteger || Peek().kind == Lexeme::kFloat) return ParseNumber();
  if (Peek().kind == Lexeme::kString) {
    std::string text;
    while (Peek().kind == Lexeme::kString) text += Take().text;
    return Node(Expression::kString, text);
  }
  if (Accept("{")) return ParseDict();
  if (Accept("[")) {
    Expression list = Node(Expression::kList, "");
    while (HasNextItem(list.operands.size(), "]")) AddOperand(list, ParseExpression());
    return list;
  }
  if (!Accept("(")) FailUnexpected("an expression");
  Expression inner =
      At(")") ? Node(Expression::kTuple, "") : ParseTuple(&ExpressionParser::ParseExpression);
  Expect(")");
  return inner;
}

Expression ExpressionParser::ParseName() {
  const std::string& name = Expect(Lexeme::kName, "a name").text;
  if (name == "true" || name == "True") return Constant(true);
  if (name == "false" || name == "False") return Constant(false);
  if (name == "none" || name == "None") return Constant(None{});
  return Node(Expression::kName, name);
}

Expression ExpressionParser::ParseNumber() {
  const Lexeme& lexeme = Take();
  if (lexeme.kind == Lexeme::kFloat) return Constant(ReadNumber<double>(lexeme));
  return Constant(ReadNumber<int64_t>(lexeme));
}

Expression ExpressionParser::ParseDict() {
  Expression dict = Node(Expression::kDict, "");
  while (HasNextItem(dict.operands.size(), "}")) {
    AddOperand(dict, ParseExpression());
    Expect(":");
    AddOperand(dict, ParseExpression());
  }
  return dict;
}

}  // namespace kvrelay::jinja
