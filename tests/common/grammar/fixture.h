#pragma once

#include <gtest/gtest.h>

#include <future>

#include "common/grammar/grammar_compiler.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace kvrelay::test {

// Grammars for the tiny model's tokenizer, in a model whose vocabulary is a little larger.
class GrammarFixture : public ::testing::Test {
 protected:
  using enum Constraint::Kind;
  using Result = GrammarCompiler::Result;
  static constexpr Token kImStart = 1;
  static constexpr Token kImEnd = 2;
  static constexpr int kVocabSize = 1030;

  GrammarFixture() { SetLimits({}); }

  void SetLimits(const GrammarLimits& limits) {
    compiler =
        std::make_unique<GrammarCompiler>(*tokenizer, kVocabSize, std::vector{kImEnd}, limits);
  }

  std::future<Result> Start(const Constraint& constraint, Tenant tenant = kNoTenant) {
    std::promise<Result> promise;
    std::future<Result> future = promise.get_future();
    compiler->Compile(constraint, tenant, [promise = std::move(promise)](Result result) mutable {
      promise.set_value(std::move(result));
    });
    return future;
  }
  Result Compile(const Constraint& constraint) { return Start(constraint).get(); }

  // One token for each byte, apart from <|im_start|>.
  std::vector<Token> Spell(std::string_view text) const {
    std::vector<Token> tokens;
    while (!text.empty()) {
      Token token = kImStart;
      if (!text.starts_with("<|im_start|>")) {
        while (tokenizer->BytesOf(token) != text.substr(0, 1)) ++token;
      }
      tokens.push_back(token);
      text.remove_prefix(tokenizer->BytesOf(token).size());
    }
    return tokens;
  }

  static bool Allows(GrammarMatcher& matcher, Token token) {
    std::vector<uint32_t> mask((kVocabSize + 31) / 32, ~0U);
    matcher.FillMask(mask);
    return (mask[token / 32] >> token % 32 & 1) != 0;
  }

  // Checks whole texts, byte by byte and in the tokenizer's own tokens.
  void ExpectTexts(const Constraint& constraint, const std::vector<std::string>& good,
                   const std::vector<std::string>& bad) {
    const Result grammar = Compile(constraint);
    ASSERT_OK(grammar) << constraint.text;
    for (const std::string& text : good) {
      EXPECT_TRUE(Matches(**grammar, Spell(text))) << text;
      const std::vector<Token> tokens = tokenizer->Encode(text, false).value();
      EXPECT_TRUE(Matches(**grammar, tokens)) << text;
    }
    for (const std::string& text : bad) EXPECT_FALSE(Matches(**grammar, Spell(text))) << text;
  }

  static bool Matches(const Grammar& grammar, std::vector<Token> tokens) {
    const auto matcher = grammar.NewMatcher();
    tokens.push_back(kImEnd);
    for (const Token token : tokens) {
      const bool allowed = Allows(*matcher, token);
      EXPECT_EQ(matcher->Accept(token), allowed) << "token " << token;
      if (!allowed) return false;
    }
    return true;
  }

  const std::unique_ptr<Tokenizer> tokenizer = Tokenizer::Load(SourcePath("models/tiny")).value();
  std::unique_ptr<GrammarCompiler> compiler;
};

}  // namespace kvrelay::test
