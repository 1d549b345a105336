#include "common/text/tokenizer.h"

#include <absl/strings/str_replace.h>
#include <gmock/gmock.h>

#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "common/base/json.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

using Tokens = std::vector<Token>;
using ::testing::AllOf;
using ::testing::ElementsAreArray;

// One of the tokenizers in tests/data/tokenizers. Aborts if it does not load.
std::unique_ptr<Tokenizer> LoadFixture(std::string_view name) {
  return Tokenizer::Load(DataPath("tokenizers") / name).value();
}

// A copy of such a tokenizer, whose files a test may change before loading it.
struct TokenizerFolder {
  explicit TokenizerFolder(std::string_view name)
      : file(ReadJsonObject(DataPath("tokenizers") / name / "tokenizer.json").value()),
        config(ReadJsonObject(DataPath("tokenizers") / name / "tokenizer_config.json").value()) {}

  absl::StatusOr<std::unique_ptr<Tokenizer>> Load() const {
    const TempDir folder;
    WriteFile(folder / "tokenizer.json", file.dump());
    if (!config.is_null()) WriteFile(folder / "tokenizer_config.json", config.dump());
    if (!tokens_map.is_null()) WriteFile(folder / "special_tokens_map.json", tokens_map.dump());
    return Tokenizer::Load(folder.path());
  }

  Json file;
  Json config;  // Null leaves the file out.
  Json tokens_map;
};

std::vector<Json> ReadJsonLines(std::string_view name) {
  std::vector<Json> all;
  std::istringstream lines(Slurp(DataPath("tokenizers") / name));
  for (std::string line; std::getline(lines, line);) all.push_back(Json::parse(line));
  return all;
}

// What tools/make_tokenizer_fixtures.py recorded of each variant of the two tokenizers.
const std::vector<Json>& Variants() {
  static const std::vector<Json> variants = ReadJsonLines("variants.jsonl");
  return variants;
}

TokenizerFolder FolderOf(const Json& variant) {
  TokenizerFolder folder(variant["base"].get<std::string>());
  folder.file.update(variant["sections"]);
  folder.file["model"].update(variant["model"]);
  if (!variant["config"].is_null()) folder.config = variant["config"];
  folder.tokens_map = variant["special_tokens_map"];
  return folder;
}

void ExpectDecoding(const Tokenizer& tokenizer, const Json& expected, const std::string& text) {
  const Tokens ids = expected["ids"];
  const std::string decoded = expected.value("decoded", text);
  EXPECT_EQ(tokenizer.Decode(ids, /*skip_special_tokens=*/false), decoded) << expected;
  EXPECT_EQ(tokenizer.Decode(ids, /*skip_special_tokens=*/true),
            expected.value("skipping", decoded))
      << expected;
}

void ExpectAsRecorded(const absl::StatusOr<std::unique_ptr<Tokenizer>>& loaded,
                      const Json& variant) {
  SCOPED_TRACE(variant["name"].get<std::string>());
  const std::vector<std::string> texts = Json::parse(Slurp(DataPath("tokenizers/texts.json")));
  ASSERT_OK(loaded);
  const Tokenizer& tokenizer = **loaded;
  EXPECT_EQ(tokenizer.vocab_size(), variant["vocab_size"].get<int>());
  EXPECT_THAT(variant["eos_tokens"].get<Tokens>(),
              ElementsAreArray(tokenizer.eos_tokens().data(), tokenizer.eos_tokens().size()));
  EXPECT_EQ(tokenizer.Encode("Hello", true).value(), variant["framed_hello"].get<Tokens>());
  for (size_t i = 0; i < texts.size(); ++i) {
    const Json& expected = variant["encodings"].at(i);
    EXPECT_EQ(tokenizer.Encode(texts[i], false).value(), expected["ids"].get<Tokens>())
        << Json(texts[i]).dump(-1, ' ', /*ensure_ascii=*/true);
    ExpectDecoding(tokenizer, expected, texts[i]);
  }
  for (const Json& expected : variant["decodings"]) ExpectDecoding(tokenizer, expected, "");
}

TEST(TokenizerTest, EveryVariantEncodesAndDecodesAsTransformersDoes) {
  ASSERT_FALSE(Variants().empty());
  for (const Json& variant : Variants()) ExpectAsRecorded(FolderOf(variant).Load(), variant);
}

TEST(TokenizerTest, AddedTokensBeyondAGapKeepTheIdsThatTheFileStates) {
  TokenizerFolder folder("byte_level");
  folder.file["model"]["vocab"]["<L>"] = 600;
  folder.file["added_tokens"].push_back({{"id", 600}, {"content", "<L>"}});
  folder.file["added_tokens"].push_back({{"id", 601}, {"content", "<R>"}});
  EXPECT_EQ(folder.Load().value()->Encode("<L><R>", false).value(), (Tokens{600, 601}));
}

class VocabAndMergesTest : public ::testing::Test {
 protected:
  // Loads vocab.json and merges.txt, together with the JSON files in `files`.
  absl::StatusOr<std::unique_ptr<Tokenizer>> LoadWith(const Json& files) const {
    const TempDir copy(folder_.path());
    for (const auto& [name, contents] : files.items()) WriteFile(copy / name, contents.dump());
    return Tokenizer::Load(copy.path());
  }

  const TempDir folder_{DataPath("tokenizers/vocab_and_merges")};
  const std::vector<Json> variants_ = ReadJsonLines("vocab_and_merges/variants.jsonl");
};

TEST_F(VocabAndMergesTest, EveryVariantEncodesAndDecodesAsTransformersDoes) {
  ASSERT_FALSE(variants_.empty());
  for (const Json& variant : variants_) ExpectAsRecorded(LoadWith(variant["files"]), variant);
}

TEST_F(VocabAndMergesTest, MergesMayBeSavedAsWindowsDoes) {
  const std::string merges = absl::StrReplaceAll(Slurp(folder_ / "merges.txt"), {{"\n", "\r\n"}});
  WriteFile(folder_ / "merges.txt", "\xEF\xBB\xBF" + merges);
  ExpectAsRecorded(LoadWith(variants_.at(0)["files"]), variants_.at(0));
}

TEST_F(VocabAndMergesTest, ATokenizerThatMaySplitTextOtherwiseIsRefusedByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer"}})", "is Qwen2Tokenizer"},
      {R"({"config.json": {"model_type": "gpt2", "tokenizer_class": "RobertaTokenizer"}})",
       "is RobertaTokenizer"},
      {R"({"config.json": {"model_type": "qwen2", "tokenizer_class": "GPT2Tokenizer"}})",
       "of type qwen2"},
      {R"({"config.json": {"model_type": "llama"}})", "names no tokenizer_class"},
      {"{}", "names no tokenizer_class"}};
  for (const auto& [files, message] : cases) {
    EXPECT_THAT(LoadWith(Json::parse(files)), StatusIs(absl::StatusCode::kUnimplemented, message));
  }
}

TEST_F(VocabAndMergesTest, MissingOrForeignMergesAreNamed) {
  const Json& files = variants_.at(0)["files"];
  WriteFile(folder_ / "merges.txt", "qq zz\n");
  EXPECT_THAT(LoadWith(files), AllOf(FailsWith("merges.txt"), FailsWith("qq")));
  std::filesystem::remove(folder_ / "merges.txt");
  EXPECT_THAT(LoadWith(files), StatusIs(absl::StatusCode::kNotFound, "merges.txt"));
}

TEST_F(VocabAndMergesTest, TokenizerJsonIsPreferred) {
  const Json file = TokenizerFolder("sentencepiece").file;
  EXPECT_EQ(LoadWith({{"tokenizer.json", file}}).value()->Encode("Hello", true).value(),
            LoadFixture("sentencepiece")->Encode("Hello", true).value());
}

std::unique_ptr<Tokenizer> LoadVariant(const std::string& name) {
  for (const Json& variant : Variants()) {
    if (variant["name"] == name) return FolderOf(variant).Load().value();
  }
  return nullptr;
}

std::string Repeat(std::string_view text, int count) {
  std::string repeated;
  for (int i = 0; i < count; ++i) repeated += text;
  return repeated;
}

TEST(TokenizerTest, LongRunsOfOneCharacterSurviveARoundTrip) {
  for (const char* name : {"byte_level", "llama3", "nemo", "sentencepiece"}) {
    const auto tokenizer = LoadVariant(name);
    for (const char character : {'a', ' ', '\n'}) {
      const std::string text(200'000, character);
      std::string decoded = tokenizer->Decode(tokenizer->Encode(text, false).value(), false);
      std::erase(decoded, '\x01');  // Some variants mark each word with it.
      EXPECT_TRUE(decoded == text) << name << " on byte " << int{character};
    }
  }
}

TEST(TokenizerTest, ATextFitsALimitOfExactlyItsTokens) {
  const Json texts = Json::parse(Slurp(DataPath("tokenizers/texts.json")));
  std::string text = Repeat("a", 300) + Repeat(" ", 300);
  for (const Json& each : texts) text += each.get<std::string>();
  for (const char* name : {"byte_level", "llama3", "qwen", "sentencepiece"}) {
    SCOPED_TRACE(name);
    const auto tokenizer = LoadVariant(name);
    const Tokens tokens = tokenizer->Encode(text, true).value();
    EXPECT_EQ(tokenizer->Encode(text, true, std::ssize(tokens)).value(), tokens);
    EXPECT_THAT(tokenizer->Encode(text, true, std::ssize(tokens) - 1),
                StatusIs(absl::StatusCode::kOutOfRange, "more than"));
  }
}

TEST(TokenizerTest, NfcSortsALongRunOfMarks) {
  const auto tokenizer = LoadVariant("qwen");
  const Tokens tokens = tokenizer->Encode(Repeat("\u0301\u0323", 100'000), false).value();
  EXPECT_TRUE(tokenizer->Decode(tokens, false) ==
              "\x01" + Repeat("\u0323", 100'000) + Repeat("\u0301", 100'000));
}

TEST(TokenizerTest, InvalidUtf8IsRefusedWithItsOffset) {
  const auto tokenizer = LoadFixture("byte_level");
  EXPECT_THAT(tokenizer->Encode("caf\xC3\xA9\x80", false), FailsWith("offset 5"));
  EXPECT_THAT(tokenizer->Encode("ab\xF0\x9F", false), FailsWith("offset 2"));
}

TEST(TokenizerTest, IdsItLacksDecodeToNothing) {
  const auto tokenizer = LoadFixture("sentencepiece");
  const Token hello = tokenizer->Encode("Hello", false).value().at(0);
  const Tokens tokens = {-1, hello, tokenizer->vocab_size(), INT32_MAX, hello, INT32_MIN};
  EXPECT_EQ(tokenizer->Decode(tokens, false), "Hello Hello");
}

TEST(TokenizerTest, ThreadsShareOneTokenizer) {
  const auto tokenizer = LoadFixture("byte_level");
  const std::string text = Repeat("The ferry's 12 letters <|im_end|>\n", 200);
  std::vector<Tokens> results(4);
  {
    std::vector<std::jthread> threads;
    for (Tokens& result : results) {
      threads.emplace_back([&, out = &result] { *out = tokenizer->Encode(text, true).value(); });
    }
  }
  EXPECT_THAT(results, ::testing::Each(tokenizer->Encode(text, true).value()));
}

absl::StatusOr<std::unique_ptr<Tokenizer>> LoadWithRegex(const std::string& regex) {
  TokenizerFolder folder("byte_level");
  folder.file["pre_tokenizer"] = {
      {"type", "Split"}, {"pattern", {{"Regex", regex}}}, {"behavior", "Isolated"}};
  return folder.Load();
}

TEST(TokenizerTest, APatternThatOutgrowsTheJitStackStillMatches) {
  const std::string text = Repeat("ab", 20'000);
  const auto tokenizer = LoadWithRegex("(a|b)+").value();
  EXPECT_TRUE(tokenizer->Decode(tokenizer->Encode(text, false).value(), false) == text);
}

TEST(TokenizerTest, APatternThatBacktracksWithoutBoundIsAnError) {
  EXPECT_THAT(LoadWithRegex("(a|aa)+$").value()->Encode(Repeat("a", 100) + "b", false),
              FailsWith("cannot split this text"));
}

// The end of this text makes the pattern fail, so the other error shows that it was never reached.
TEST(TokenizerTest, TheTextBeyondTheLimitIsNotSplit) {
  const auto tokenizer = LoadWithRegex(R"(\d|(a|aa)+$)").value();
  const std::string text = Repeat("1", 200) + Repeat("a", 100) + "b";
  EXPECT_THAT(tokenizer->Encode(text, false), FailsWith("cannot split this text"));
  EXPECT_THAT(tokenizer->Encode(text, false, 100), FailsWith("more than 100 tokens"));
}

TEST(TokenizerLoadTest, RegexSyntaxThatPcre2ReadsDifferentlyIsRefused) {
  for (const char* regex :
       {R"(\w)", R"(\h)", R"(\p{Han})", R"(\xE9)", R"([\P{L}])", "[a[b]]", "[a&&b]", "[[:alpha:]]",
        "a{1,3}+", "a{,3}", "a{2}?", "(?i)a", "(?m:.)", "(?i:ss)", "(?i:é)", "\\p"}) {
    EXPECT_THAT(LoadWithRegex(regex), FailsWith("is not supported")) << regex;
  }
  EXPECT_THAT(LoadWithRegex("(a"), FailsWith("regular expression `(a`"));
}

TEST(TokenizerLoadTest, WhatIsUnsupportedOrMalformedIsRefusedByName) {
  const struct {
    const char* pointer;
    const char* value;
    const char* message;
  } cases[] = {
      {"/normalizer", R"({"type": "Precompiled"})", "normalizer Precompiled: not supported"},
      {"/normalizer/normalizers/1/type", R"("NFKC")", "normalizer NFKC"},
      {"/pre_tokenizer", R"({"type": "Whitespace"})", "pre_tokenizer Whitespace"},
      {"/pre_tokenizer", R"({"type": "Split", "behavior": "Both"})", "behavior \"Both\""},
      {"/pre_tokenizer", R"({"type": "Metaspace", "replacement": "ab"})", "one character"},
      {"/post_processor/type", R"("BertProcessing")", "post_processor BertProcessing"},
      {"/post_processor/special_tokens/<s>/ids/0", "9999", "the id 9999"},
      {"/post_processor/single", "[]", "the text once"},
      {"/decoder", "null", "no decoder"},
      {"/decoder/decoders/2/type", R"("WordPiece")", "decoder WordPiece"},
      {"/decoder/decoders/2/type", R"("Metaspace")", "in that order"},
      {"/decoder/decoders/3/stop", "1", "\"stop\" must be 0"},
      {"/model/type", R"("Unigram")", "Unigram is not supported"},
      {"/model/dropout", "0.1", "dropout"},
      {"/model/end_of_word_suffix", R"("</w>")", "end_of_word_suffix"},
      {"/model/unk_token", R"("<what>")", "unk_token \"<what>\""},
      {"/model/merges/0", R"(["a", "<what>"])", "needs the token \"<what>\""},
      {"/model/merges/0", R"("a b c")", "exactly one space"},
      {"/model/vocab/a", "0", "share the id 0"},
      {"/model/vocab/a", "2000000000", "out of range"},
      {"/added_tokens/1/id", "7", "\"<s>\" is listed with the id 7"},
      {"/added_tokens/1/content", R"("")", "empty"},
  };
  for (const auto& [pointer, value, message] : cases) {
    TokenizerFolder folder("sentencepiece");
    folder.file[Json::json_pointer(pointer)] = Json::parse(value);
    EXPECT_THAT(folder.Load(), AllOf(FailsWith("tokenizer.json"), FailsWith(message))) << pointer;
  }
}

TEST(TokenizerLoadTest, ABadConfigIsRefusedByName) {
  for (const auto& [config, message] :
       {std::pair{R"({"eos_token": 2})", "eos_token"},
        {R"({"split_special_tokens": true})", "split_special_tokens"},
        {R"({"added_tokens_decoder": {"x": {}}})", "\"x\" is not an id"},
        {R"({"added_tokens_decoder": {"900": {"content": "<new>"}}})", "the id 900"},
        {R"({"fast_tokenizer_files": ["tokenizer.4.0.json"]})", "tokenizer.4.0.json"},
        {R"({"image_token": "<new>"})", "image_token"},
        {"[]", "JSON object"}}) {
    TokenizerFolder folder("sentencepiece");
    folder.config = Json::parse(config);
    EXPECT_THAT(folder.Load(), AllOf(FailsWith("tokenizer_config.json"), FailsWith(message)));
  }
}

TEST(TokenizerLoadTest, AMissingOrTruncatedFileIsNamed) {
  const TempDir folder;
  EXPECT_THAT(Tokenizer::Load(folder.path()), FailsWith("tokenizer.json"));
  WriteFile(folder / "tokenizer.json", R"({"model": {"vocab)");
  EXPECT_THAT(Tokenizer::Load(folder.path()), FailsWith("tokenizer.json: not valid JSON"));
}

// Every member and item of `json`, at any depth.
void CollectValues(Json& json, std::vector<Json*>& values) {
  if (!json.is_structured()) return;
  for (Json& value : json) {
    values.push_back(&value);
    CollectValues(value, values);
  }
}

TEST(TokenizerLoadTest, AValueOfTheWrongTypeAnywhereGivesAnErrorOrAWorkingTokenizer) {
  TokenizerFolder folder("sentencepiece");
  folder.file["model"]["vocab"] = {{"<unk>", 0}, {"<s>", 1}, {"</s>", 2}, {"a", 3}, {"aa", 4}};
  folder.file["model"]["merges"] = Json::parse(R"([["a", "a"]])");
  std::vector<Json*> values;
  CollectValues(folder.file, values);
  CollectValues(folder.config, values);
  for (Json* value : values) {
    for (Json wrong : Json::parse(R"([null, -1, "", [[]], {"a": 1}])")) {
      value->swap(wrong);
      if (const auto tokenizer = folder.Load(); tokenizer.ok()) {
        EXPECT_OK((*tokenizer)->Encode("aa <s>b", true));
      } else {
        EXPECT_THAT(tokenizer, FailsWith(".json"));
      }
      value->swap(wrong);
    }
  }
}

}  // namespace
}  // namespace kvrelay::test
