#pragma once

#include "common/text/template/lexer.h"
#include "common/text/template/syntax.h"

namespace kvrelay::jinja {

// A cursor over lexemes that reads expressions, with Jinja's precedence. Throws TemplateError.
class ExpressionParser {
 public:
  // How deep brackets and blocks may nest, and how high an expression's tree may grow.
  static constexpr int kMaxNesting = 64;
  static constexpr int kMaxHeight = 256;

  explicit ExpressionParser(std::vector<Lexeme> lexemes) : lexemes_(std::move(lexemes)) {}

  const Lexeme& Peek(size_t offset = 0) const;
  const Lexeme& Take();
  // A `word` is a name or an operator.
  bool At(std::string_view word, size_t offset = 0) const;
  bool Accept(std::string_view word);
  void Expect(std::string_view word);
  const Lexeme& Expect(Lexeme::Kind kind, std::string_view description);
  [[noreturn]] void FailUnexpected(std::string_view wanted) const;

  // Whether another item follows in a comma-separated list, of which `num_read` have been read.
  // If not, takes the `closing` bracket.
  bool HasNextItem(size_t num_read, std::string_view closing);

  Expression ParseExpression();
  // The same, but leaves a trailing `if` to the caller.
  Expression ParseOr();
  Expression ParseTarget();
  // Parses one `item`, or a tuple of them without brackets.
  Expression ParseTuple(Expression (ExpressionParser::*item)());
  // `name` or `name(arguments)`, as a filter of `subject`.
  Expression ParseFilter(Expression subject);

  // Counts one level of nesting for as long as it lives.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --parser_.nesting_; }

   private:
    ExpressionParser& parser_;
  };

 private:
  template <typename... Operands>
  Expression Node(Expression::Kind kind, std::string_view text, Operands... operands) const;
  Expression Constant(const Value& value) const;

  Expression ParseAnd();
  Expression ParseNot();
  Expression ParseComparison();
  Expression ParseBinary(size_t precedence);
  Expression ParseFiltered();
  Expression ParseSigned();
  Expression ParsePostfix(Expression subject);
  Expression ParseSubscript(Expression subject);
  Expression ParseTest(Expression subject);
  Expression ParseArguments(Expression call);
  Expression ParsePrimary();
  Expression ParseName();
  Expression ParseNumber();
  Expression ParseDict();

  std::vector<Lexeme> lexemes_;
  size_t position_ = 0;
  int line_ = 1;  // The line of the last lexeme taken.
  int nesting_ = 0;
};

}  // namespace kvrelay::jinja
