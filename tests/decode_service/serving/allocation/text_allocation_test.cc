#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "common/text/tokenizer.h"
#include "decode_service/serving/choice_writer.h"
#include "tests/support/count_allocations.h"
#include "tests/support/files.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

TEST(TextAllocationTest, WritingTokensAndLookingForAStopStringAllocatesNothing) {
  const auto tokenizer = Tokenizer::Load(DataPath("tokenizers/sentencepiece")).value();
  // Many of these tokens are single bytes, and some of those leave a character unfinished.
  const std::vector<Token> tokens = SomeTokens(150);
  const StopRules stop{.max_tokens = 150};
  const StopStrings stop_strings = {"never"};
  std::string text;
  text.reserve(4096);

  const int at_start = num_allocations;
  ChoiceWriter writer(*tokenizer, stop, stop_strings, /*skip_special_tokens=*/true);
  const int after_construction = num_allocations;
  FinishReason reason = FinishReason::kNone;
  for (const Token token : tokens) reason = writer.Append(token, text);
  const int at_end = num_allocations;

  EXPECT_GT(after_construction, at_start) << "allocations are not being counted";
  EXPECT_EQ(at_end, after_construction);
  EXPECT_EQ(reason, FinishReason::kLength);
  EXPECT_FALSE(text.empty());
}

}  // namespace
}  // namespace kvrelay::test
