#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <random>
#include <vector>

#include "common/base/grammar.h"
#include "tests/common/engine/chain_model.h"

namespace kvrelay::test {

// A trivial grammar: a finite automaton over ChainModel's token ids, which starts in state 0.
struct DfaGrammar final : Grammar {
  static constexpr int kForbidden = -1;
  static constexpr Token kEnd = ChainModel::kVocabSize - 1;

  struct State {
    State() { next.fill(kForbidden); }
    std::array<int, ChainModel::kVocabSize> next;
    std::optional<Token> guess;  // What GuessForced() says here, rightly or not.
  };

  // Allows only `tokens`, and nothing after them.
  static std::shared_ptr<DfaGrammar> Spelling(const std::vector<Token>& tokens) {
    auto grammar = std::make_shared<DfaGrammar>();
    grammar->states.resize(tokens.size() + 1);
    for (int i = 0; i < std::ssize(tokens); ++i) {
      grammar->states[i].next[tokens[i]] = i + 1;
      grammar->states[i].guess = tokens[i];
    }
    return grammar;
  }

  // Its states allow one token, a few or most. The last kind also allow kEnd, which nothing
  // follows.
  static std::shared_ptr<DfaGrammar> Random(int seed) {
    constexpr int kNumStates = 12;
    std::mt19937 random(seed);
    auto grammar = std::make_shared<DfaGrammar>();
    grammar->states.resize(kNumStates + 1);
    for (int i = 0; i < kNumStates; ++i) {
      State& state = grammar->states[i];
      const int num_edges = std::array{1, 3, 400}[i % 3];
      for (int edge = 0; edge < num_edges; ++edge) {
        const auto token = static_cast<Token>(random() % kEnd);
        state.next[token] = edge == 0 ? (i + 1) % kNumStates : random() % kNumStates;
        if (num_edges <= 3) state.guess = token;
      }
      if (num_edges > 3) state.next[kEnd] = kNumStates;
    }
    return grammar;
  }

  // The state after `tokens`, or kForbidden.
  int StateAfter(std::span<const Token> tokens) const {
    int state = 0;
    for (const Token token : tokens) {
      if (state != kForbidden) state = states[state].next[token];
    }
    return state;
  }

  class Matcher final : public GrammarMatcher {
   public:
    explicit Matcher(const DfaGrammar& grammar) : grammar_(grammar) {
      path_.reserve(256);
      path_.push_back(0);
    }

    bool Accept(Token token) override {
      const int next = grammar_.states[path_.back()].next[token];
      if (next == kForbidden || token == grammar_.wrongly_rejected) return false;
      path_.push_back(next);
      return true;
    }
    void Rollback(int num_tokens) override {
      ASSERT_LT(num_tokens, std::ssize(path_));
      path_.resize(path_.size() - num_tokens);
    }
    void FillMask(std::span<uint32_t> mask) override {
      ++grammar_.num_masks;
      std::ranges::fill(mask, 0);
      const int* const next = grammar_.states[path_.back()].next.data();
      for (Token token = 0; token < ChainModel::kVocabSize; ++token) {
        if (next[token] != kForbidden) mask[token / 32] |= 1U << token % 32;
      }
    }
    void GuessForced(int max_tokens, std::vector<Token>& tokens) override {
      for (int state = path_.back(); max_tokens > 0 && state != kForbidden; --max_tokens) {
        const State& here = grammar_.states[state];
        if (!here.guess) return;
        state = here.next[tokens.emplace_back(*here.guess)];
      }
    }
    absl::Status CheckCost() const override {
      if (path_.back() != grammar_.slow_state) return absl::OkStatus();
      return absl::InvalidArgumentError("too slow");
    }

   private:
    const DfaGrammar& grammar_;
    std::vector<int> path_;
  };

  std::unique_ptr<GrammarMatcher> NewMatcher() const override {
    return std::make_unique<Matcher>(*this);
  }

  std::vector<State> states;
  Token wrongly_rejected = kNoToken;  // A fault: masks allow this token, and Accept() does not.
  int slow_state = kForbidden;        // CheckCost() fails in this state.
  mutable int num_masks = 0;
};

}  // namespace kvrelay::test
