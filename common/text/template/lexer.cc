#include "common/text/template/lexer.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <charconv>

#include "common/text/template/error.h"
#include "common/text/template/unicode.h"

namespace kvrelay::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

std::string NormalizeNewlines(std::string_view source) {
  std::string text =
      absl::StrReplaceAll({source.data(), source.size()}, {{"\r\n", "\n"}, {"\r", "\n"}});
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

// The length of `{% name %}` at the start of `text`, up to its end marker; 0 if it is not there.
size_t MatchBareTag(std::string_view text, std::string_view name) {
  if (!text.starts_with("{%")) return 0;
  std::string_view rest = text.substr(2);
  if (rest.starts_with('-') || rest.starts_with('+')) rest.remove_prefix(1);
  rest = StripLeft(rest);
  if (!rest.starts_with(name)) return 0;
  rest = StripLeft(rest.substr(name.size()));
  const bool ends = rest.starts_with("%}") || rest.starts_with("-%}") || rest.starts_with("+%}");
  return ends ? text.size() - rest.size() : 0;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Lexeme> Run() {
    while (!rest_.empty()) {
      LexText(FindOpening());
      if (rest_.starts_with("{#")) {
        SkipComment();
      } else if (const size_t size = MatchBareTag(rest_, "raw")) {
        LexRaw(size);
      } else if (rest_.starts_with("{%")) {
        LexCode(Lexeme::kTagBegin, Lexeme::kTagEnd, "%}");
      } else if (!rest_.empty()) {
        LexCode(Lexeme::kPrintBegin, Lexeme::kPrintEnd, "}}");
      }
    }
    Emit(Lexeme::kEnd, "");
    return std::move(lexemes_);
  }

 private:
  char Peek(size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }

  std::string_view Take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    line_ += std::count(taken.begin(), taken.end(), '\n');
    if (!taken.empty()) previous_ = taken.back();
    return taken;
  }

  void SkipSpace() { Take(rest_.size() - StripLeft(rest_).size()); }

  void Emit(Lexeme::Kind kind, std::string_view text) {
    lexemes_.push_back({kind, std::string(text), line_});
  }

  size_t FindOpening() const {
    for (size_t i = rest_.find('{'); i != kNowhere; i = rest_.find('{', i + 1)) {
      if (Peek(i + 1) == '{' || Peek(i + 1) == '%' || Peek(i + 1) == '#') return i;
    }
    return rest_.size();
  }

  // The next `size` bytes, less the white space that the opening marker after them removes.
  void LexText(size_t size) {
    std::string_view text = rest_.substr(0, size);
    const char sign = Peek(size + 2);
    if (sign == '-') {
      text = StripRight(text);
    } else if (size < rest_.size() && sign != '+' && Peek(size + 1) != '{') {
      const size_t line_start = text.rfind('\n') + 1;
      if ((line_start > 0 || previous_ == '\n') && StripLeft(text.substr(line_start)).empty()) {
        text = text.substr(0, line_start);
      }
    }
    if (!text.empty()) Emit(Lexeme::kText, text);
    Take(size);
  }

  void TakeOpening() { Take(Peek(2) == '-' || Peek(2) == '+' ? 3 : 2); }

  // Takes `marker`, if it is next, with its sign and the white space that it removes.
  bool TakeClosing(std::string_view marker, bool trim_newline) {
    const char sign = Peek(0) == '-' || (Peek(0) == '+' && trim_newline) ? Peek(0) : '\0';
    if (!rest_.substr(sign ? 1 : 0).starts_with(marker)) return false;
    Take(marker.size() + (sign ? 1 : 0));
    if (sign == '-') SkipSpace();
    if (!sign && trim_newline && Peek(0) == '\n') Take(1);
    return true;
  }

  void SkipComment() {
    TakeOpening();
    const size_t end = rest_.find("#}");
    if (end == kNowhere) FailAt(line_, "this comment is never closed");
    Take(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
    TakeClosing("#}", /*trim_newline=*/true);
  }

  void LexRaw(size_t tag_size) {
    Take(tag_size);
    if (!TakeClosing("%}", /*trim_newline=*/false)) FailAt(line_, "'raw' cannot end with +%}");
    for (size_t i = rest_.find("{%"); i != kNowhere; i = rest_.find("{%", i + 1)) {
      if (const size_t size = MatchBareTag(rest_.substr(i), "endraw")) {
        LexText(i);
        Take(size);
        TakeClosing("%}", /*trim_newline=*/true);
        return;
      }
    }
    FailAt(line_, "this 'raw' is never closed");
  }

  void LexCode(Lexeme::Kind begin, Lexeme::Kind end, std::string_view marker) {
    const int first_line = line_;
    Emit(begin, rest_.substr(0, 2));
    TakeOpening();
    int num_open_braces = 0;  // The }} that ends {'a': {'b': 1}} is no marker.
    for (SkipSpace();; SkipSpace()) {
      const int line = line_;
      if (num_open_braces <= 0 && TakeClosing(marker, end == Lexeme::kTagEnd)) {
        lexemes_.push_back({end, std::string(marker), line});
        return;
      }
      if (rest_.empty()) FailAt(first_line, "this tag is never closed with ", marker);
      const char c = Peek(0);
      num_open_braces += (c == '{') - (c == '}');
      if (absl::ascii_isdigit(c)) {
        LexNumber();
      } else if (absl::ascii_isalpha(c) || c == '_') {
        Emit(Lexeme::kName, Take(EndOfWord(0)));
      } else if (c == '\'' || c == '"') {
        LexString();
      } else {
        LexOperator();
      }
    }
  }

  size_t EndOfWord(size_t i) const {
    while (absl::ascii_isalnum(Peek(i)) || Peek(i) == '_') ++i;
    return i;
  }

  size_t EndOfDigits(size_t i) const {
    while (absl::ascii_isdigit(Peek(i)) || (Peek(i) == '_' && absl::ascii_isdigit(Peek(i + 1)))) {
      ++i;
    }
    return i;
  }

  // As in 0x1F, 0o17 and 0b11.
  void LexPrefixedInteger(int base) {
    std::string digits(Take(EndOfWord(0)).substr(2));
    std::erase(digits, '_');
    int64_t number = 0;
    const char* end = digits.data() + digits.size();
    const std::from_chars_result result = std::from_chars(digits.data(), end, number, base);
    if (result.ec != std::errc() || result.ptr != end) {
      FailAt(line_, "'", digits, "' is not a 64-bit number in base ", base);
    }
    Emit(Lexeme::kInteger, Cat(number));
  }

  void LexNumber() {
    for (const auto& [letter, base] : {std::pair{'x', 16}, {'o', 8}, {'b', 2}}) {
      if (Peek(0) == '0' && absl::ascii_tolower(Peek(1)) == letter) return LexPrefixedInteger(base);
    }
    const size_t integer_end = EndOfDigits(0);
    size_t end = integer_end;
    if (previous_ != '.') {  // rows.0.1 is two lookups
      if (Peek(end) == '.' && absl::ascii_isdigit(Peek(end + 1))) end = EndOfDigits(end + 1);
      const size_t exponent = end + (Peek(end + 1) == '+' || Peek(end + 1) == '-' ? 2 : 1);
      if (absl::ascii_tolower(Peek(end)) == 'e' && absl::ascii_isdigit(Peek(exponent))) {
        end = EndOfDigits(exponent);
      }
    }
    std::string digits(Take(end));
    std::erase(digits, '_');
    Emit(end == integer_end ? Lexeme::kInteger : Lexeme::kFloat, digits);
  }

  void LexString() {
    const int first_line = line_;
    const char quote = Take(1)[0];
    std::string text;
    while (!rest_.starts_with(quote)) {
      if (rest_.empty()) FailAt(first_line, "this string is never closed");
      const char c = Take(1)[0];
      text += c == '\\' ? TakeEscape() : std::string(1, c);
    }
    Take(1);
    lexemes_.push_back({Lexeme::kString, std::move(text), first_line});
  }

  // What follows a backslash, by Python's rules.
  std::string TakeEscape() {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    const char c = Peek(0);
    if (c == 'N' || (c & 0x80) != 0) Unsupported(line_, "the escape \\", FirstCharacter(rest_));
    if (c >= '0' && c <= '7') {
      return TakeCharCode(std::min<size_t>(rest_.find_first_not_of("01234567"), 3), 8);
    }
    const std::string_view letter = Take(1);
    if (c == 'x' || c == 'u' || c == 'U') return TakeCharCode(c == 'x' ? 2 : c == 'u' ? 4 : 8, 16);
    if (const size_t i = kLetters.find(c); i != kNowhere) return {"\\'\"\a\b\f\n\r\t\v"[i]};
    return c == '\n' ? "" : Cat("\\", letter);
  }

  std::string TakeCharCode(size_t num_digits, int base) {
    const std::string_view digits = Take(num_digits);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr;
    if (end - digits.data() != num_digits || code > 0x10FFFF || (code >> 11) == (0xD800 >> 11)) {
      FailAt(line_, "an escape in this string names no character");
    }
    return ToUtf8(code);
  }

  void LexOperator() {
    for (const std::string_view op : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest_.starts_with(op)) return Emit(Lexeme::kOperator, Take(2));
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(Peek(0)) == kNowhere) {
      FailAt(line_, "unexpected character '", FirstCharacter(rest_), "'");
    }
    Emit(Lexeme::kOperator, Take(1));
  }

  std::string_view rest_;
  char previous_ = '\n';
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> Lex(std::string_view source) {
  if (FindInvalidUtf8(source)) Fail("the template is not valid UTF-8");
  const std::string text = NormalizeNewlines(source);
  return Lexer(text).Run();
}

}  // namespace kvrelay::jinja
