#include "common/grammar/matcher.h"

#include <algorithm>
#include <ctime>

#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/grammar/limits.h"
#include "common/grammar/xgrammar_calls.h"

namespace kvrelay {
namespace {

// CPU time, so that a busy machine does not make a grammar seem slow.
double ThreadMilliseconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return 1e3 * static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_nsec);
}

class EarleyMatcher final : public GrammarMatcher {
 public:
  EarleyMatcher(const xgrammar::CompiledGrammar& compiled, const GrammarVocabulary& vocabulary,
                bool allow_special)
      : vocabulary_(vocabulary), allow_special_(allow_special), matcher_(compiled) {}

  bool Accept(Token token) override {
    if (ended_ || token < 0 || token >= std::ssize(vocabulary_.spellings)) return false;
    const std::vector<Token>& ends = vocabulary_.end_tokens;
    if (std::find(ends.begin(), ends.end(), token) != ends.end()) return ended_ = MayEnd();
    if ((ValidTokens()[token / 32] >> token % 32 & 1) == 0) return false;
    const double start = ThreadMilliseconds();
    const bool is_accepted = matcher_.AcceptToken(token);
    NoteCost(start);
    if (!is_accepted) return false;
    utf8_states_.push_back(vocabulary_.After(utf8_states_.back(), token));
    return true;
  }

  void Rollback(int num_tokens) override {
    if (num_tokens > 0 && std::exchange(ended_, false)) --num_tokens;
    matcher_.Rollback(num_tokens);
    utf8_states_.resize(utf8_states_.size() - num_tokens);
  }

  void FillMask(std::span<uint32_t> mask) override {
    const std::vector<uint32_t>& valid = ValidTokens();
    std::fill(mask.begin() + (ended_ ? 0 : std::ssize(valid)), mask.end(), 0);
    if (ended_) return;
    const double start = ThreadMilliseconds();
    FillMaskOf(matcher_, mask.first(valid.size()));
    NoteCost(start);
    for (size_t i = 0; i < valid.size(); ++i) mask[i] &= valid[i];
    if (!MayEnd()) return;
    for (const Token end : vocabulary_.end_tokens) mask[end / 32] |= uint32_t{1} << end % 32;
  }

  void GuessForced(int max_tokens, std::vector<Token>& tokens) override {
    if (ended_ || max_tokens <= 0 || utf8_states_.back() != kBetweenCharacters) return;
    const std::string forced = matcher_.FindJumpForwardString();
    int num_accepted = 0;
    for (const Token token : Tokenize(forced, max_tokens)) {
      if (num_accepted == max_tokens || !Accept(token)) break;
      tokens.push_back(token);
      ++num_accepted;
    }
    Rollback(num_accepted);
  }

  absl::Status CheckCost() const override {
    if (excess_milliseconds_ < kMaskAllowanceMilliseconds) return absl::OkStatus();
    return InvalidArgument("following the grammar has come to take more than the limit of ",
                           kMaxMillisecondsPerMask, " ms for each token; make it less ambiguous");
  }

 private:
  // Accepting a token has the same limit as a mask. A resumed answer is accepted without masks.
  void NoteCost(double start_milliseconds) {
    const double excess = ThreadMilliseconds() - start_milliseconds - kMaxMillisecondsPerMask;
    excess_milliseconds_ = std::max(0.0, excess_milliseconds_ + excess);
  }

  bool MayEnd() const {
    return utf8_states_.back() == kBetweenCharacters && matcher_.IsCompleted();
  }

  const std::vector<uint32_t>& ValidTokens() const {
    const Utf8State state = utf8_states_.back();
    return allow_special_ && state == kBetweenCharacters ? vocabulary_.valid_text_or_special
                                                         : vocabulary_.valid_text[state];
  }

  // Tokens that spell a prefix of `bytes`. The model's own tokenizer is the best guide to what the
  // model writes, so it splits the ordinary text.
  std::vector<Token> Tokenize(std::string_view bytes, int max_tokens) const {
    constexpr size_t kBytesPerToken = 16;  // Far above the average. It bounds the work.
    bytes = bytes.substr(0, kBytesPerToken * max_tokens);
    std::vector<Token> tokens;
    while (!bytes.empty()) {
      const size_t size_before = bytes.size();
      const std::string_view text = bytes.substr(0, FindInvalidUtf8(bytes).value_or(bytes.size()));
      const auto encoded = vocabulary_.tokenizer.Encode(text, /*add_special_tokens=*/false);
      for (const Token token : encoded.value_or(std::vector<Token>())) {
        if (token >= std::ssize(vocabulary_.spellings)) break;
        const std::string& spelling = vocabulary_.spellings[token];
        if (spelling.empty() || !bytes.starts_with(spelling)) break;
        tokens.push_back(token);
        bytes.remove_prefix(spelling.size());
      }
      if (bytes.size() < size_before) continue;
      // A special token is next, or the tokenizer changes the text, as by a leading space.
      const Token token = LongestTokenAtStartOf(bytes);
      if (token == kNoToken) break;
      tokens.push_back(token);
      bytes.remove_prefix(vocabulary_.spellings[token].size());
    }
    return tokens;
  }

  Token LongestTokenAtStartOf(std::string_view bytes) const {
    const auto& sorted = vocabulary_.info.GetSortedDecodedVocab();
    Token longest = kNoToken;
    for (size_t size = 1; size <= bytes.size(); ++size) {
      const std::string_view prefix = bytes.substr(0, size);
      const auto found = std::partition_point(
          sorted.begin(), sorted.end(), [&](const auto& entry) { return entry.second < prefix; });
      if (found == sorted.end() || !found->second.starts_with(prefix)) break;
      if (found->second == prefix) longest = found->first;
    }
    return longest;
  }

  const GrammarVocabulary& vocabulary_;
  const bool allow_special_;
  xgrammar::GrammarMatcher matcher_;
  // At the start, and after each token but an end token.
  std::vector<Utf8State> utf8_states_ = {kBetweenCharacters};
  bool ended_ = false;
  double excess_milliseconds_ = 0;  // What the latest masks have taken beyond their limit.
};

class EarleyGrammar final : public Grammar {
 public:
  EarleyGrammar(xgrammar::CompiledGrammar compiled,
                std::shared_ptr<const GrammarVocabulary> vocabulary, bool allow_special)
      : compiled_(std::move(compiled)),
        vocabulary_(std::move(vocabulary)),
        allow_special_(allow_special) {}

  std::unique_ptr<GrammarMatcher> NewMatcher() const override {
    return std::make_unique<EarleyMatcher>(compiled_, *vocabulary_, allow_special_);
  }

 private:
  const xgrammar::CompiledGrammar compiled_;
  const std::shared_ptr<const GrammarVocabulary> vocabulary_;
  const bool allow_special_;
};

}  // namespace

std::shared_ptr<const Grammar> WrapGrammar(xgrammar::CompiledGrammar compiled,
                                           std::shared_ptr<const GrammarVocabulary> vocabulary,
                                           bool allow_special) {
  return std::make_shared<EarleyGrammar>(std::move(compiled), std::move(vocabulary), allow_special);
}

}  // namespace kvrelay
