// Tests of the steps between sampled tokens and streamed text: UTF-8, the detokenizer and stop
// strings.
#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "common/base/utf8.h"
#include "common/text/detokenizer.h"
#include "common/text/stop_matcher.h"
#include "common/text/tokenizer.h"
#include "tests/support/files.h"

namespace kvrelay::test {
namespace {

using Strings = std::vector<std::string>;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

TEST(Utf8Test, EachMaximalInvalidSubsequenceBecomesOneReplacementCharacter) {
  EXPECT_EQ(ToValidUtf8("a\u00e9\u6d77\U0010ffff"), "a\u00e9\u6d77\U0010ffff");
  EXPECT_EQ(ToValidUtf8("\xF0\x9F\x98!\x80\xE2\x82"), "\ufffd!\ufffd\ufffd");
  EXPECT_EQ(ToValidUtf8("\xC0\xAF"), "\ufffd\ufffd");                      // Overlong.
  EXPECT_EQ(ToValidUtf8("\xE0\x9F\xBF"), "\ufffd\ufffd\ufffd");            // Overlong.
  EXPECT_EQ(ToValidUtf8("\xF0\x8F\xBF\xBF"), "\ufffd\ufffd\ufffd\ufffd");  // Overlong.
  EXPECT_EQ(ToValidUtf8("\xED\xA0\x80"), "\ufffd\ufffd\ufffd");            // A surrogate.
  EXPECT_EQ(ToValidUtf8("\xF4\x90\x80\x80"), "\ufffd\ufffd\ufffd\ufffd");  // Past U+10FFFF.
}

std::unique_ptr<Tokenizer> Load(std::string_view name) {
  return Tokenizer::Load(DataPath("tokenizers") / name).value();
}

// One piece for each token, then what Flush() returns.
Strings Stream(const Tokenizer& tokenizer, const std::vector<Token>& tokens,
               bool continues_text = false) {
  Detokenizer detokenizer(tokenizer, /*skip_special_tokens=*/true, continues_text);
  Strings pieces;
  for (const Token token : tokens) pieces.push_back(detokenizer.Push(token));
  pieces.push_back(detokenizer.Flush());
  return pieces;
}

// In the SentencePiece fixture, the byte tokens follow three special ones.
std::vector<Token> ByteTokens(std::string_view bytes) {
  std::vector<Token> tokens;
  for (const unsigned char byte : bytes) tokens.push_back(3 + byte);
  return tokens;
}

TEST(DetokenizerTest, AnEmojiOfFourTokensArrivesWhole) {
  const auto byte_level = Load("byte_level");
  EXPECT_THAT(Stream(*byte_level, byte_level->Encode("😀", false).value()),
              ElementsAre("", "", "", "😀", ""));
  EXPECT_THAT(Stream(*Load("sentencepiece"), ByteTokens("😀")), ElementsAre("", "", "", "😀", ""));
}

TEST(DetokenizerTest, AnUnfinishedCharacterIsReplacedAtTheEnd) {
  const auto byte_level = Load("byte_level");
  const std::vector<Token> emoji = byte_level->Encode("😀", false).value();
  EXPECT_THAT(Stream(*byte_level, {emoji[0], emoji[1]}), ElementsAre("", "", "\ufffd"));
  EXPECT_THAT(Stream(*Load("sentencepiece"), ByteTokens("\xF0\x9F")),
              ElementsAre("", "", "\ufffd\ufffd"));
}

TEST(DetokenizerTest, AStrayByteIsReplacedAtOnceAndSparesItsNeighbours) {
  EXPECT_THAT(Stream(*Load("sentencepiece"), ByteTokens("\n\x80é")),
              ElementsAre("\n", "\ufffd", "", "é", ""));
}

TEST(DetokenizerTest, TheFirstSpaceIsKeptOnlyAfterAPrompt) {
  const auto tokenizer = Load("sentencepiece");
  const std::vector<Token> tokens = tokenizer->Encode("the ferry", true).value();
  EXPECT_THAT(Stream(*tokenizer, tokens), ElementsAre("", "the", " ferry", ""));
  EXPECT_THAT(Stream(*tokenizer, tokens, /*continues_text=*/true),
              ElementsAre("", " the", " ferry", ""));
}

TEST(DetokenizerTest, ASkippedOrUnknownTokenDoesNotBreakACharacter) {
  const std::vector<Token> bytes = ByteTokens("é");
  EXPECT_THAT(Stream(*Load("sentencepiece"), {bytes[0], 2, 511, bytes[1]}),
              ElementsAre("", "", "", "é", ""));
}

TEST(DetokenizerTest, EveryPieceOfARandomStreamIsValidUtf8) {
  std::mt19937 random(1);
  for (const char* name : {"byte_level", "sentencepiece"}) {
    std::vector<Token> tokens(20'000);
    for (Token& token : tokens) token = random() % 512;
    for (const std::string& piece : Stream(*Load(name), tokens)) {
      ASSERT_EQ(FindInvalidUtf8(piece), std::nullopt);
    }
  }
}

TEST(StopMatcherTest, AStopStringAcrossPiecesNeverLeaks) {
  const Strings stops = {"END"};
  StopMatcher matcher(stops);
  EXPECT_THAT(matcher.Push("the E", true), FieldsAre("the ", false));
  EXPECT_THAT(matcher.Push("ND of it", true), FieldsAre("", true));
  EXPECT_THAT(matcher.Push("more", true), FieldsAre("", true));
  EXPECT_EQ(matcher.Flush(), "");
}

TEST(StopMatcherTest, TextBeforeTheStopInTheSamePieceIsEmitted) {
  EXPECT_THAT(StopMatcher(Strings{"\n"}).Push("?\n", true), FieldsAre("?", true));
}

TEST(StopMatcherTest, AnUnfinishedStopStringIsFlushed) {
  const Strings stops = {"END"};
  StopMatcher matcher(stops);
  EXPECT_THAT(matcher.Push("OPEN", true), FieldsAre("OP", false));
  EXPECT_EQ(matcher.Flush(), "EN");
}

TEST(StopMatcherTest, OnlyThePieceInWhichAMatchEndsDecidesWhetherItStops) {
  const Strings stops = {"END"};
  StopMatcher matcher(stops);
  EXPECT_THAT(matcher.Push("END E", false), FieldsAre("END ", false));
  EXPECT_THAT(matcher.Push("ND", true), FieldsAre("", true));
}

TEST(StopMatcherTest, TheMatchThatEndsFirstWinsAndThenTheLongest) {
  EXPECT_THAT(StopMatcher(Strings{"abcd", "bc"}).Push("abcd", true), FieldsAre("a", true));
  EXPECT_THAT(StopMatcher(Strings{"c", "bc"}).Push("abcd", true), FieldsAre("a", true));
}

// What must have been emitted of `text`, by brute force. Matches may end from `first_end` on.
StopMatcher::Result TrivialModel(const Strings& stops, const std::string& text, size_t first_end) {
  for (size_t end = first_end; end <= text.size(); ++end) {
    for (size_t begin = 0; begin < end; ++begin) {
      if (std::count(stops.begin(), stops.end(), text.substr(begin, end - begin)) > 0) {
        return {text.substr(0, begin), true};
      }
    }
  }
  for (size_t begin = 0; begin < text.size(); ++begin) {
    const std::string tail = text.substr(begin);
    for (const std::string& stop : stops) {
      if (stop != tail && stop.starts_with(tail)) return {text.substr(0, begin), false};
    }
  }
  return {text, false};
}

TEST(StopMatcherTest, AgreesWithBruteForceHoweverTheTextIsCut) {
  std::mt19937 random(2);
  const auto word = [&](int max_size) {
    std::string text(random() % (max_size + 1), ' ');
    for (char& letter : text) letter = "aabbc"[random() % 5];
    return text;
  };
  for (int round = 0; round < 2000; ++round) {
    const Strings stops = {word(7), word(7), word(7)};
    const int num_protected = random() % 4;
    StopMatcher matcher(stops);
    std::string text;
    StopMatcher::Result total;
    size_t first_end = 1;
    for (int i = 0; i < 10; ++i) {
      const std::string piece = word(4);
      text += piece;
      if (i < num_protected) first_end = text.size() + 1;
      const StopMatcher::Result result = matcher.Push(piece, i >= num_protected);
      total = {total.text + result.text, result.stopped};
      const StopMatcher::Result expected = TrivialModel(stops, text, first_end);
      ASSERT_THAT(total, FieldsAre(expected.text, expected.stopped)) << "round " << round;
    }
    ASSERT_EQ(matcher.Flush(), total.stopped ? "" : text.substr(total.text.size()));
  }
}

TEST(StopMatcherTest, AStopStringMatchesWithAndWithoutHiddenText) {
  const auto visible_text = [](const std::string& stop) {
    StopMatcher matcher({stop});
    std::string text = matcher.Push("one", true).text;
    text += matcher.PushHidden("<x>", true).text;
    text += matcher.PushHidden("<y>", true).text;
    text += matcher.Push("two", true).text;
    return text + matcher.Flush();
  };
  EXPECT_EQ(visible_text("never"), "onetwo");
  EXPECT_EQ(visible_text("<y>"), "one");
  EXPECT_EQ(visible_text("ne<x"), "o");
  EXPECT_EQ(visible_text("e<x><y>tw"), "on");
  EXPECT_EQ(visible_text(">t"), "one");
  EXPECT_EQ(visible_text("etw"), "on");
  EXPECT_EQ(visible_text("e<x>t"), "onetwo");
}

}  // namespace
}  // namespace kvrelay::test
