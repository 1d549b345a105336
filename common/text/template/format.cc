#include "common/text/template/format.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "common/text/template/error.h"
#include "common/text/template/operators.h"
#include "common/text/template/unicode.h"

namespace kvrelay::jinja {
namespace {

// The shortest digits that read back as `number`, in Python's choice of notation.
std::string FloatRepr(double number) {
  if (std::isnan(number)) return "nan";
  if (std::isinf(number)) return number > 0 ? "inf" : "-inf";
  const double magnitude = std::abs(number);
  const bool fixed = magnitude == 0 || (magnitude >= 1e-4 && magnitude < 1e16);
  const auto notation = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  char digits[32];
  std::string text(digits, std::to_chars(digits, std::end(digits), number, notation).ptr);
  if (fixed && text.find('.') == std::string::npos) text += ".0";
  return text;
}

std::string ReprChar(char32_t c, char quote) {
  if (c == '\\' || c == static_cast<char32_t>(quote)) return {'\\', static_cast<char>(c)};
  if (c == '\n') return "\\n";
  if (c == '\r') return "\\r";
  if (c == '\t') return "\\t";
  if (IsPrintable(c)) return ToUtf8(c);
  if (c <= 0xFF) return Cat("\\x", absl::Hex(c, absl::kZeroPad2));
  if (c <= 0xFFFF) return Cat("\\u", absl::Hex(c, absl::kZeroPad4));
  return Cat("\\U", absl::Hex(c, absl::kZeroPad8));
}

std::string JsonChar(char32_t c, bool ensure_ascii) {
  constexpr std::u32string_view kShortened = U"\"\\\n\r\t\b\f";
  if (const size_t i = kShortened.find(c); i != kShortened.npos) return {'\\', "\"\\nrtbf"[i]};
  if (c >= ' ' && (c <= '~' || !ensure_ascii)) return ToUtf8(c);
  if (c <= 0xFFFF) return Cat("\\u", absl::Hex(c, absl::kZeroPad4));
  c -= 0x10000;
  return Cat("\\u", absl::Hex(0xD800 + (c >> 10)), "\\u", absl::Hex(0xDC00 + (c & 0x3FF)));
}

class Writer {
 public:
  explicit Writer(Runtime& runtime) : runtime_(runtime) {}
  String Finish() { return runtime_.NewString(out_); }

 protected:
  void Put(std::string_view text) { runtime_.Append(out_, text); }
  Runtime& runtime() { return runtime_; }

  // Writes escape(character) for each character, with that character's source.
  template <typename Function>
  void PutEscaped(std::string_view text, const Function& escape) {
    while (!text.empty()) {
      SourceMap::Run run = runtime_.TakeRun(text);
      while (!run.text.empty()) runtime_.Append(out_, escape(PopChar(run.text)), run.source);
    }
  }

 private:
  Runtime& runtime_;
  SourcedText out_;
};

class ReprWriter : public Writer {
 public:
  using Writer::Writer;

  void Write(const Value& value) {
    const Runtime::Level level(runtime());
    if (value.Is<Undefined>()) return Put("Undefined");
    if (value.Is<None>()) return Put("None");
    if (const bool* flag = value.If<bool>()) return Put(*flag ? "True" : "False");
    if (const int64_t* integer = value.If<int64_t>()) return Put(Cat(*integer));
    if (const double* number = value.If<double>()) return Put(FloatRepr(*number));
    if (const String* string = value.If<String>()) return WriteString(*string);
    if (const Dict* dict = value.Object<const Dict>()) return WriteDict(*dict);
    if (IsListOrTuple(value)) return WriteSequence(*value.If<Sequence>());
    Fail("a ", TypeName(value), " cannot be printed");
  }

 private:
  void WriteString(const String& string) {
    const std::string_view text = string.text;
    runtime().Spend(text.size() / 4);
    const bool prefer_double = text.find('\'') != text.npos && text.find('"') == text.npos;
    const std::string_view quote = prefer_double ? "\"" : "'";
    if (string.markup) Put("Markup(");
    Put(quote);
    PutEscaped(text, [&](char32_t c) { return ReprChar(c, quote[0]); });
    Put(quote);
    if (string.markup) Put(")");
  }

  void WriteSequence(const Sequence& sequence) {
    const bool tuple = sequence.kind == Sequence::kTuple;
    Put(tuple ? "(" : "[");
    for (size_t i = 0; i < sequence.size; ++i) {
      if (i > 0) Put(", ");
      Write(sequence.data[i]);
    }
    Put(!tuple ? "]" : sequence.size == 1 ? ",)" : ")");
  }

  void WriteDict(const Dict& dict) {
    Put("{");
    for (const Dict::Entry& entry : dict.entries()) {
      if (&entry != dict.entries().data()) Put(", ");
      Write(entry.key);
      Put(": ");
      Write(entry.value);
    }
    Put("}");
  }
};

class JsonWriter : public Writer {
 public:
  JsonWriter(Runtime& runtime, const JsonStyle& style) : Writer(runtime), style_(style) {}

  void Write(const Value& value, int depth) {
    const Runtime::Level level(runtime());
    if (value.Is<None>()) return Put("null");
    if (const bool* flag = value.If<bool>()) return Put(*flag ? "true" : "false");
    if (const int64_t* integer = value.If<int64_t>()) return Put(Cat(*integer));
    if (const double* number = value.If<double>()) return WriteFloat(*number);
    if (const String* string = value.If<String>()) return WriteString(string->text);
    if (const Dict* dict = value.Object<const Dict>()) return WriteObject(dict->entries(), depth);
    if (IsListOrTuple(value)) return WriteArray(ItemsOf(*value.If<Sequence>()), depth);
    FailExpected("a value that JSON can hold", value);
  }

 private:
  void WriteFloat(double number) {
    if (std::isnan(number)) return Put("NaN");
    if (std::isinf(number)) return Put(number > 0 ? "Infinity" : "-Infinity");
    Put(FloatRepr(number));
  }

  void WriteString(std::string_view text) {
    runtime().Spend(text.size() / 4);
    Put("\"");
    PutEscaped(text, [&](char32_t c) { return JsonChar(c, style_.ensure_ascii); });
    Put("\"");
  }

  void WriteKey(const Value& key) {
    if (const String* string = key.If<String>()) return WriteString(string->text);
    Put("\"");
    Write(key, 0);
    Put("\"");
  }

  void WriteArray(Items items, int depth) {
    Put("[");
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) Put(style_.item_separator);
      BreakLine(depth + 1);
      Write(items[i], depth + 1);
    }
    if (!items.empty()) BreakLine(depth);
    Put("]");
  }

  void WriteObject(std::vector<Dict::Entry> entries, int depth) {
    runtime().Spend(entries.size());
    if (style_.sort_keys) {
      std::stable_sort(entries.begin(), entries.end(), [&](const auto& a, const auto& b) {
        return std::is_lt(Compare(runtime(), a.key, b.key));
      });
    }
    Put("{");
    for (size_t i = 0; i < entries.size(); ++i) {
      if (i > 0) Put(style_.item_separator);
      BreakLine(depth + 1);
      WriteKey(entries[i].key);
      Put(style_.key_separator);
      Write(entries[i].value, depth + 1);
    }
    if (!entries.empty()) BreakLine(depth);
    Put("}");
  }

  void BreakLine(int depth) {
    if (!style_.indent) return;
    runtime().Scan(depth);
    Put("\n");
    for (int i = 0; i < depth; ++i) Put(*style_.indent);
  }

  const JsonStyle& style_;
};

}  // namespace

String ToString(Runtime& runtime, const Value& value) {
  if (const String* string = value.If<String>()) return *string;
  if (value.Is<Undefined>() || (value.Is<None>() && value.If<None>()->prints_as_nothing)) return {};
  ReprWriter writer(runtime);
  writer.Write(value);
  return writer.Finish();
}

String Escape(Runtime& runtime, const String& string) {
  static constexpr std::string_view kSpecial = "&<>'\"";
  static constexpr std::string_view kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  if (string.markup) return string;
  runtime.Spend(string.text.size() / 4);
  SourcedText out;
  for (std::string_view rest = string.text; !rest.empty();) {
    const SourceMap::Run run = runtime.TakeRun(rest);
    for (const char& c : run.text) {
      const size_t i = kSpecial.find(c);
      runtime.Append(out, i == kSpecial.npos ? std::string_view(&c, 1) : kEntities[i], run.source);
    }
  }
  return {runtime.NewString(out).text, /*markup=*/true};
}

String ToJson(Runtime& runtime, const Value& value, const JsonStyle& style) {
  JsonWriter writer(runtime, style);
  writer.Write(value, 0);
  return writer.Finish();
}

}  // namespace kvrelay::jinja
