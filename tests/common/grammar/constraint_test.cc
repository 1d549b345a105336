#include "tests/common/grammar/fixture.h"

namespace kvrelay::test {
namespace {

using ConstraintTest = GrammarFixture;

TEST_F(ConstraintTest, JsonMayBeCompactOrIndentedButNotPaddedWithoutEnd) {
  ExpectTexts(
      {kJsonSchema, kAnyJsonObject},
      {"{}", R"({"a":[1,-2.5e3,"\u00e9\n",null]})", R"({"a": true, "b": {}})",
       "{\n    \"a\": [\n\t\t1\n    ]\n}"},
      {"[]", "{\n\n}", "{  }", "{} ", "{\n" + std::string(41, ' ') + "}", "{\"a\":\"\n\"}"});
}

TEST_F(ConstraintTest, PropertiesKeepTheirOrderAndAreNotRepeatedAsAdditionalOnes) {
  ExpectTexts({kJsonSchema, R"({"properties":{"z":{"type":"integer"},"a":{"type":"null"}},
                                "required":["a"],"additionalProperties":true})"},
              {R"({"z":1,"a":null})", R"({"a":null,"zz":"x"})"},
              {R"({"a":null,"z":1})", R"({"a":null,"\u007a":"x"})", R"({"z":1})"});
}

TEST_F(ConstraintTest, LengthsCountCharactersNotEscapesOrBytes) {
  for (const int n : {3, 200}) {
    const std::string rest(n - 2, 'x');
    ExpectTexts({kJsonSchema, Cat(R"({"type":"string","minLength":2,"maxLength":)", n, "}")},
                {Cat(R"("é)", rest, R"(\n")"), R"("a\nb")"},
                {Cat(R"("abc)", rest, "\""), Cat(R"("a\nc)", rest, "\""), R"("é")", "\"a\x01\""});
  }
}

TEST_F(ConstraintTest, TakesTheDialectsOfZodDraft7AndOpenApi) {
  ExpectTexts({kJsonSchema, R"({"type":"string","format":"email","pattern":
      "^(?!\\.)(?!.*\\.\\.)([A-Za-z0-9_'+\\-\\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\\-]*\\.)+[A-Za-z]{2,}$"})"},
              {R"("a.b@c.org")"}, {R"("a..b@c.org")", R"("a@c")"});
  ExpectTexts({kJsonSchema, R"({"type":"array","items":[{"$ref":"#/definitions/a%20b"}],
      "additionalItems":false,"definitions":{"a b":{"type":"integer","nullable":true,
      "minimum":-9007199254740991,"maximum":9007199254740991}}})"},
              {"[null]", "[9007199254740991]"}, {"[1,2]", "[9007199254740992]"});
}

TEST_F(ConstraintTest, KnowsTheFormats) {
  const auto format = [](const char* name) {
    return Constraint{kJsonSchema, Cat(R"({"type":"string","format":")", name, "\"}")};
  };
  ExpectTexts(format("date"), {R"("2024-02-29")"}, {R"("2023-02-29")", R"("1900-02-29")"});
  ExpectTexts(format("duration"), {R"("P1DT2H")", R"("PT5M")"}, {R"("P")", R"("P1DT")"});
  ExpectTexts(format("uri"), {R"("https://a.example:80/b?c=%20#d")", R"("urn:x")"}, {R"("a b")"});
  ExpectTexts({kJsonSchema, R"({"type":"string","format":"uri","minLength":1,"maxLength":2083})"},
              {R"("https://a.example/b?c=d")"},
              {R"("http://a b")", Cat("\"http://a/", std::string(2075, 'x'), "\"")});
  ExpectTexts({kJsonSchema, R"({"type":"string","format":"email","maxLength":255})"},
              {R"("a.b+c@d-e.co.uk")"}, {R"("a@b")", R"("a..b@c.org")"});
  ExpectTexts(format("hostname"), {R"("a-b.example")"}, {R"("-a")"});
}

TEST_F(ConstraintTest, RefusesByNameAndPlaceWhatItCannotEnforce) {
  const std::pair<std::string, std::string> cases[] = {
      {"not", R"("not":{})"},
      {"uniqueItems", R"("uniqueItems":true)"},
      {"oneOf", R"("oneOf":[{"type":"integer"},{"type":"number"}])"},
      {"multipleOf", R"("multipleOf":0.1)"},
      {"format", R"("format":"isbn")"},
      {"pattern", R"("pattern":"(a)\\1")"},
      {"pattern", R"("enum":["a"],"pattern":"b")"},
      {"minProperties", R"("minProperties":2)"},
      {"minLength", R"("minLength":"2")"},
      {"$ref", R"("$ref":"other.json")"},
  };
  for (const auto& [keyword, members] : cases) {
    EXPECT_THAT(Compile({kJsonSchema, Cat(R"({"properties":{"x":{)", members, "}}}")}),
                StatusIs(absl::StatusCode::kInvalidArgument,
                         Cat("\"", keyword, "\" at #/properties/x/", keyword)));
  }
  EXPECT_THAT(Compile({kJsonSchema, R"({"$ref":"#"})"}), FailsWith("cycle"));
  EXPECT_THAT(Compile({kJsonSchema, R"({"type":"string","enum":[1]})"}), FailsWith("no value"));
  EXPECT_THAT(Compile({kJsonSchema, R"({"anyOf":[{"$ref":"#"}]})"}), FailsWith("no text"));
}

TEST_F(ConstraintTest, RegexesChoicesAndGrammarsMatchWholeTexts) {
  ExpectTexts({kRegex, R"((\d{2}|é)+x?)"}, {"12é", "éx"}, {"", "1", "12xx"});
  ExpectTexts({kRegex, "a^b|c"}, {"c"}, {"ab"});
  ExpectTexts({kChoice, "", {"yes", "y", "a\"|\\\n"}}, {"y", "yes", "a\"|\\\n"}, {"ye", ""});
  ExpectTexts({kGrammar, R"(root ::= root "+" [0-9] | [0-9])"}, {"1+2+3"}, {"1+"});
}

TEST_F(ConstraintTest, ErrorsOfXgrammarAreOneCleanLine) {
  const Result result = Compile({kGrammar, "root ::= missing"});
  EXPECT_THAT(result, StatusIs(absl::StatusCode::kInvalidArgument, "\"missing\""));
  EXPECT_THAT(MessageOf(result.status()), ::testing::Not(::testing::ContainsRegex("\n|\\.cc")));
}

TEST_F(ConstraintTest, OrdinaryTextHoldsNoSpecialTokenAndNoInvalidUtf8) {
  ExpectTexts({kJsonSchema, R"({"type":"string"})"}, {"\"😀\""},
              {R"("<|im_start|>")", "\"\xED\xA0\x80\"", "\"\xC0\x80\"", R"("\ud800")"});
  ExpectTexts({kStructuralTag, R"({"type":"structural_tag","format":{"type":"any_text"}})"},
              {"a<|im_start|>é"}, {"\xC3", "\x80", "\xC3<|im_start|>", "\xFF"});
}

TEST_F(ConstraintTest, ATagTriggersOnTheSpecialTokenThatItNames) {
  ExpectTexts({kStructuralTag, R"({"triggers":["<|im_start|>"],"structures":[
                  {"begin":"<|im_start|>f","schema":{"type":"string"},"end":"!"}]})"},
              {"text", R"(a<|im_start|>f"x"!b)"},
              {"<|im_start|>g", R"(<|im_start|>f"<|im_start|>"!)"});
  EXPECT_THAT(
      Compile({kStructuralTag, R"({"format":{"type":"json_schema","json_schema":{"if":{}}}})"}),
      FailsWith("\"if\" at #/format/json_schema/if"));
  EXPECT_THAT(
      Compile({kStructuralTag, R"({"format":{"type":"const_string","value":"<|im_end|>"}})"}),
      FailsWith("names the end token"));
}

TEST_F(ConstraintTest, ASchemaInATagMayHaveALabelAndAFallback) {
  const auto tag = [](std::string_view fallback) {
    return Constraint{kStructuralTag,
                      Cat(R"({"format":{"type":"json_schema","json_schema":{"if":{}},)",
                          R"("label":"my schema","fallback":)", fallback, "}}")};
  };
  ExpectTexts(tag(R"({"type":"const_string","value":"true"})"), {"true"}, {"1"});
  EXPECT_THAT(Compile(tag("null")), FailsWith("my schema: "));
}

TEST_F(ConstraintTest, XmlParametersHoldBareStringsAndOtherwiseJson) {
  const auto parameter = [](const char* name, const char* value) {
    return Cat("<parameter=", name, ">\n", value, "\n</parameter>\n");
  };
  const auto tag = [](const char* schema) {
    return Constraint{kStructuralTag, Cat(R"({"format":{"type":"json_schema","style":"qwen_xml",)",
                                          R"("json_schema":)", schema, "}}")};
  };
  ExpectTexts(tag(R"({"properties":{"s":{"type":"string"},"n":{"type":"array"},"e":{"enum":["x"]}},
                      "required":["s"]})"),
              {parameter("s", "a \"b\"\n</p>") + parameter("n", R"(["c"])") + parameter("e", "x")},
              {"", parameter("s", "</parameter>"), parameter("s", "") + parameter("n", "c")});
  ExpectTexts(tag(R"({"properties":{"s":{"type":"string","maxLength":40}}})"),
              {parameter("s", "a\nb")}, {parameter("s", std::string(41, 'a').c_str())});
  ExpectTexts(tag(kAnyJsonObject), {"", parameter("k", "v") + parameter("l", "1")}, {"{}"});
}

TEST_F(ConstraintTest, NothingFollowsTheEndTokenUntilItIsTakenBack) {
  const Result grammar = Compile({kRegex, "[^b]+"});
  const auto matcher = grammar.value()->NewMatcher();
  const Token a = Spell("a")[0];
  EXPECT_FALSE(matcher->Accept(kImEnd));
  EXPECT_FALSE(Allows(*matcher, kVocabSize - 1));
  EXPECT_FALSE(matcher->Accept(kVocabSize - 1));
  ASSERT_TRUE(matcher->Accept(a) && matcher->Accept(kImEnd));
  EXPECT_FALSE(Allows(*matcher, a) || Allows(*matcher, kImEnd) || matcher->Accept(a));
  matcher->Rollback(2);
  EXPECT_TRUE(Allows(*matcher, a));
  EXPECT_FALSE(Allows(*matcher, kImEnd));
}

TEST_F(ConstraintTest, ForcedTextIsGuessedInTheTokenizersOwnTokens) {
  const std::string text = "<|im_start|>the king and the queen";
  const Result grammar =
      Compile({kStructuralTag, Cat(R"({"format":{"type":"const_string","value":")", text, "\"}}")});
  const auto matcher = grammar.value()->NewMatcher();
  std::vector<Token> guess;
  matcher->GuessForced(2, guess);
  EXPECT_EQ(guess.size(), 2);
  guess.clear();
  matcher->GuessForced(100, guess);
  EXPECT_EQ(guess, tokenizer->Encode(text, false).value());
}

}  // namespace
}  // namespace kvrelay::test
