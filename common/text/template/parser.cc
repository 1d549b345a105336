#include "common/text/template/parser.h"

#include <algorithm>
#include <utility>

#include "common/text/template/error.h"
#include "common/text/template/expression_parser.h"

namespace kvrelay::jinja {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view source) : in_(Lex(source)) {}

  Block Run() { return ParseUntil({}); }

 private:
  using Tags = std::initializer_list<std::string_view>;

  // Reads statements up to the name of one of `closers`, or to the end.
  Block ParseUntil(Tags closers) {
    Block block;
    while (in_.Peek().kind != Lexeme::kEnd) {
      const Lexeme& next = in_.Take();
      if (next.kind == Lexeme::kText) {
        block.push_back({Print{{Expression::kString, next.line, next.text}}});
      } else if (next.kind == Lexeme::kPrintBegin) {
        block.push_back({Print{in_.ParseTuple(&ExpressionParser::ParseExpression)}});
        in_.Expect(Lexeme::kPrintEnd, "'}}'");
      } else if (std::any_of(closers.begin(), closers.end(),
                             [&](auto tag) { return in_.At(tag); })) {
        break;
      } else {
        block.push_back(ParseTag());
        in_.Expect(Lexeme::kTagEnd, "'%}'");
      }
    }
    return block;
  }

  // Ends the opening tag and reads its body. The last of `closers` is the end tag.
  Block ParseBody(Tags closers) {
    const ExpressionParser::Nesting nesting(in_);
    in_.Accept(":");
    const int line = in_.Expect(Lexeme::kTagEnd, "'%}'").line;
    Block body = ParseUntil(closers);
    if (in_.Peek().kind == Lexeme::kEnd) {
      FailAt(line, "this block is never closed with '", *std::rbegin(closers), "'");
    }
    return body;
  }

  Block ParseLastBody(std::string_view end_tag) {
    Block body = ParseBody({end_tag});
    in_.Expect(end_tag);
    return body;
  }

  // An optional `else` part, and the end tag.
  Block ParseOtherwise(std::string_view end_tag) {
    if (in_.Accept("else")) return ParseLastBody(end_tag);
    in_.Expect(end_tag);
    return {};
  }

  // A body that Jinja compiles to a function, which `break` cannot leave.
  Block ParseFunctionBody(std::string_view end_tag) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    Block body = ParseLastBody(end_tag);
    in_loop_ = was_in_loop;
    return body;
  }

  Statement ParseTag() {
    const Lexeme& tag = in_.Expect(Lexeme::kName, "the name of a tag");
    const std::string& name = tag.text;
    if (name == "if") return {ParseIf()};
    if (name == "for") return {ParseFor()};
    if (name == "set") return ParseSet();
    if (name == "macro") return {ParseMacro()};
    if (name == "filter") {
      Expression value = ParseFilters(in_.ParseFilter(Captured()));
      Block body = ParseLastBody("endfilter");
      return {Capture{std::nullopt, std::move(value), std::move(body)}};
    }
    if (name == "generation") {
      Block body = ParseFunctionBody("endgeneration");
      return {Capture{std::nullopt, Captured(), std::move(body)}};
    }
    if (name == "break" || name == "continue") {
      if (!in_loop_) FailAt(tag.line, "'", name, "' is outside a loop");
      return {name == "break" ? Flow::kBreak : Flow::kContinue};
    }
    if (name.starts_with("end") || name == "else" || name == "elif") {
      FailAt(tag.line, "'", name, "' does not belong to the block that is open here");
    }
    return ParseUnsupportedTag(tag);
  }

  // Reads past one of Jinja's other tags, which fail only if they are reached.
  Statement ParseUnsupportedTag(const Lexeme& tag) {
    constexpr std::string_view kBlocks[] = {"autoescape", "block", "call", "with"};
    constexpr std::string_view kSingles[] = {"extends", "from", "import", "include", "print"};
    const bool is_block = std::ranges::count(kBlocks, tag.text) > 0;
    if (!is_block && std::ranges::count(kSingles, tag.text) == 0) {
      FailAt(tag.line, "there is no tag '", tag.text, "'");
    }
    SkipToTagEnd();
    if (is_block) {
      ParseLastBody("end" + tag.text);
      SkipToTagEnd();
    }
    return {Print{{Expression::kUnsupported, tag.line, Cat("the tag '", tag.text, "'")}}};
  }

  void SkipToTagEnd() {
    while (in_.Peek().kind != Lexeme::kTagEnd && in_.Peek().kind != Lexeme::kEnd) in_.Take();
  }

  If ParseIf() {
    If node;
    do {
      Expression condition = in_.ParseTuple(&ExpressionParser::ParseOr);
      Block body = ParseBody({"elif", "else", "endif"});
      node.branches.push_back({std::move(condition), std::move(body)});
    } while (in_.Accept("elif"));
    node.otherwise = ParseOtherwise("endif");
    return node;
  }

  For ParseFor() {
    For node{.target = in_.ParseTuple(&ExpressionParser::ParseTarget)};
    in_.Expect("in");
    node.source = in_.ParseTuple(&ExpressionParser::ParseOr);
    if (in_.Accept("if")) node.condition = in_.ParseExpression();
    if (in_.At("recursive")) {
      node.source = {Expression::kUnsupported, in_.Take().line, "a 'recursive' loop"};
    }
    const bool was_in_loop = std::exchange(in_loop_, true);
    node.body = ParseBody({"else", "endfor"});
    in_loop_ = was_in_loop;
    node.otherwise = ParseOtherwise("endfor");
    return node;
  }

  Statement ParseSet() {
    Target target = in_.ParseTuple(&ExpressionParser::ParseTarget);
    if (in_.Accept("=")) {
      Expression value = in_.ParseTuple(&ExpressionParser::ParseExpression);
      return {Set{std::move(target), std::move(value)}};
    }
    Expression value = ParseFilters(Captured());
    Block body = ParseLastBody("endset");
    return {Capture{std::move(target), std::move(value), std::move(body)}};
  }

  MacroDefinition ParseMacro() {
    MacroDefinition node{in_.Expect(Lexeme::kName, "the name of a macro").text};
    in_.Expect("(");
    while (in_.HasNextItem(node.parameters.size(), ")")) {
      node.parameters.push_back({in_.Expect(Lexeme::kName, "a parameter").text});
      if (in_.Accept("=")) node.parameters.back().fallback = in_.ParseExpression();
    }
    node.body = ParseFunctionBody("endmacro");
    return node;
  }

  Expression Captured() const {
    return {Expression::kName, in_.Peek().line, std::string(Capture::kCaptured)};
  }

  Expression ParseFilters(Expression value) {
    while (in_.Accept("|")) value = in_.ParseFilter(std::move(value));
    return value;
  }

  ExpressionParser in_;
  bool in_loop_ = false;
};

}  // namespace

Block ParseStatements(std::string_view source) { return Parser(source).Run(); }

}  // namespace kvrelay::jinja
