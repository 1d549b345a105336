#include "common/text/template/template.h"

#include <random>

#include "common/text/template/unicode.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace kvrelay::jinja {
namespace {

using test::FailsWith;
using test::StatusIs;

constexpr Limits kSmall = {.max_steps = 100'000,
                           .max_memory_bytes = 4 << 20,
                           .max_text_bytes = 1 << 20,
                           .max_items = 10'000};

absl::StatusOr<std::string> Render(std::string_view source, const Limits& limits = kSmall) {
  KVRELAY_ASSIGN_OR_RETURN(const Template parsed, Template::Parse(source));
  Runtime runtime(limits);
  KVRELAY_ASSIGN_OR_RETURN(const SourcedText out, parsed.Render(runtime, {}));
  return out.text();
}

std::string Repeated(std::string_view text, int count) {
  std::string out;
  while (count-- > 0) out += text;
  return out;
}

// Applies `step` to ns.v over and over, then prints `result`.
std::string Iterated(std::string_view start, std::string_view step, int count,
                     std::string_view result = "") {
  return Cat("{% set ns = namespace(v=", start, ") %}{% for i in range(", count,
             ") %}{% set ns.v = ", step, " %}{% endfor %}", result);
}

TEST(TemplateTest, WhatWeLackFailsByNameAndOnlyIfItRuns) {
  const std::pair<const char*, const char*> cases[] = {
      {"{% include 'a' %}", "the tag 'include'"},
      {"{{ a | wordwrap }}", "the filter 'wordwrap'"},
      {"{{ [1] | map('wordwrap') }}", "the filter 'wordwrap'"},
      {"{% set a | wordwrap %}{% endset %}", "the filter 'wordwrap'"},
      {"{{ a is escaped }}", "the test 'escaped'"},
      {"{{ [1] | selectattr('b', 'escaped') }}", "the test 'escaped'"},
      {"{% with a = 1 %}{{ a }}{% endwith %}", "the tag 'with'"},
      {"{{ 'a'.zfill(3) }}", "the method 'zfill'"},
      {"{{ '%s' % a }}", "formatting a string with %"},
      {"{{ range(*a) }}", "unpacking arguments"},
      {"{% for a in b recursive %}{% endfor %}", "a 'recursive' loop"},
      {"{% macro f() %}{{ varargs }}{% endmacro %}{{ f() }}", "'varargs' in a macro"},
  };
  for (const auto& [source, what] : cases) {
    EXPECT_EQ(Render(Cat("{% if false %}", source, "{% endif %}fine")).value(), "fine");
    EXPECT_THAT(Render(Cat("{# one\ntwo #}\n{%- if true -%}\n", source, "{% endif %}")),
                StatusIs(absl::StatusCode::kUnimplemented, Cat("line 4: ", what)));
  }
}

TEST(TemplateTest, ASyntaxErrorSaysWhatAndWhere) {
  const std::pair<const char*, const char*> cases[] = {
      {"\n{% for a in b %}\n", "line 2: this block is never closed with 'endfor'"},
      {"{% if a %}\n{% endfor %}", "line 2: 'endfor' does not belong"},
      {"{{ 'a\nb' c }}", "line 2: expected '}}', found 'c'"},
      {"{{ a ? b }}", "line 1: unexpected character '?'"},
      {"{% do a %}", "line 1: there is no tag 'do'"},
      {"{{ '\\ud800' }}", "names no character"},
      {"\xFF", "not valid UTF-8"},
  };
  for (const auto& [source, message] : cases) {
    EXPECT_THAT(Template::Parse(source), FailsWith(message));
  }
}

TEST(TemplateTest, ARenderingErrorSaysWhatAndWhere) {
  EXPECT_THAT(Render("\n{{ {}.tool.name }}"), FailsWith("line 2: 'tool' is undefined"));
  EXPECT_THAT(Render("{{ 1 | tojson(pretty=true) }}"),
              FailsWith("line 1: 'tojson' takes no arguments other than"));
  EXPECT_THAT(Render("{{ 'a'.replace('b') }}"),
              FailsWith("line 1: 'replace' needs the argument 'new'"));
  EXPECT_THAT(Render("{{ [].append(1) }}"), FailsWith("may not change a list"));
  EXPECT_THAT(Render("{% macro f() %}{{ 'a' }}{% endmacro %}\n{{ f() + 1 }}"),
              FailsWith("line 2: cannot apply + to str and int"));
}

TEST(TemplateTest, WhatPythonWouldRenderOtherwiseIsRefused) {
  EXPECT_THAT(Render("{{ 2 ** 63 }}"), FailsWith("does not fit in 64 bits"));
  EXPECT_THAT(Render("{{ (-9223372036854775807 - 1) // -1 }}"), FailsWith("does not fit"));
  EXPECT_THAT(Render("{{ [1] | select }}"), FailsWith("a generator cannot be printed"));
}

TEST(TemplateTest, AMacroOrLoopCannotOutliveItsBlock) {
  const std::string leak =
      "{% set ns = namespace() %}{% for i in [1, 2] if i %}{% macro f() %}{{ i }}{% endmacro %}"
      "{% set ns.f, ns.loop = f, loop %}{% break %}{% endfor %}";
  EXPECT_THAT(Render(leak + "{{ ns['f']() }}"), FailsWith("called outside its block"));
  EXPECT_THAT(Render(leak + "{{ ns.loop.last }}"), FailsWith("after its loop has ended"));
}

TEST(TemplateTest, DeepSyntaxIsRefusedAtParse) {
  for (const char* opening : {"(", "[", "not ", "-", "f(", "a[", "1 if 1 else "}) {
    EXPECT_THAT(Template::Parse("{{ " + Repeated(opening, 2000) + " }}"), FailsWith("nest more"));
  }
  EXPECT_THAT(Template::Parse(Repeated("{% if a %}", 2000)), FailsWith("nest more"));
  for (const char* link : {" + a", ".a", " | trim", " or a"}) {
    EXPECT_THAT(Template::Parse("{{ a" + Repeated(link, 2000) + " }}"), FailsWith("chains more"));
  }
}

TEST(TemplateTest, RecursionIsBounded) {
  EXPECT_THAT(Render("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), FailsWith("nest more"));
  for (const char* use : {"{{ ns.v }}", "{{ ns.v | tojson }}", "{{ ns.v == ns.v }}"}) {
    EXPECT_THAT(Render(Iterated("[]", "[ns.v]", 1000, use)), FailsWith("nest more"));
  }
}

TEST(TemplateTest, WorkIsBounded) {
  EXPECT_THAT(Render("{% set r = range(1000) %}{% for a in r %}{% for b in r %}{% endfor %}"
                     "{% endfor %}"),
              FailsWith("more than 100000 steps"));
  EXPECT_THAT(Render(Iterated("[]", "[ns.v, ns.v]", 60, "{{ ns.v == ns.v }}")), FailsWith("steps"));
  EXPECT_THAT(Render(Iterated("'a' * 100000", "ns.v if 'b' not in ns.v", 100)), FailsWith("steps"));
}

TEST(TemplateTest, TextListsAndMemoryAreBounded) {
  EXPECT_THAT(Render("{% set s = 'a' * 1000 %}{% for i in range(2000) %}{{ s }}{% endfor %}"),
              FailsWith("text grows past 1"));
  EXPECT_THAT(Render("{{ 'a' * 2 ** 62 }}"), FailsWith("text grows past"));
  EXPECT_THAT(Render(Iterated("[1]", "ns.v + ns.v", 60)), FailsWith("past 10000 items"));
  EXPECT_THAT(Render(Iterated("'a' * 100000", "'b' + ns.v", 100)), FailsWith("of memory"));
}

TEST(TemplateTest, ADamagedTemplateGivesValidTextOrAnErrorWithALine) {
  const std::string corpus = test::Slurp(test::DataPath("templates/features.txt"));
  std::mt19937 random(1);
  int num_rendered = 0;
  for (int round = 0; round < 3000; ++round) {
    const size_t begin = corpus.rfind('\n', random() % corpus.size()) + 1;
    std::string source = corpus.substr(begin, corpus.find('\n', begin) - begin);
    const size_t position = random() % (source.size() + 1);
    const std::string splice = corpus.substr(random() % corpus.size(), round % 4);
    source.replace(position, random() % 4, splice);
    if (FindInvalidUtf8(source)) continue;
    const absl::StatusOr<std::string> result = Render(source);
    num_rendered += result.ok();
    ASSERT_TRUE(result.ok() ? !FindInvalidUtf8(*result)
                            : MessageOf(result.status()).starts_with("line"))
        << source;
  }
  EXPECT_GT(num_rendered, 300);
}

}  // namespace
}  // namespace kvrelay::jinja
