// Usage: grammar_walk MODEL_FOLDER NUM_WALKS
// Reads a JSON schema from each line of the input. Answers each with one line: a JSON list of the
// texts of those random walks that came to an end, or a JSON string that says why it was refused.

#include <future>
#include <iostream>
#include <optional>
#include <random>

#include "common/base/json.h"
#include "common/base/status.h"
#include "common/grammar/grammar_compiler.h"

namespace kvrelay {
namespace {

std::optional<std::string> Walk(const Grammar& grammar, const Tokenizer& tokenizer,
                                const std::vector<Token>& closers, std::mt19937& random) {
  const Token end = tokenizer.eos_tokens()[0];
  const auto matcher = grammar.NewMatcher();
  std::vector<uint32_t> mask((tokenizer.vocab_size() + 31) / 32);
  const auto allowed = [&](Token token) { return (mask[token / 32] >> token % 32 & 1) != 0; };
  std::string text;
  for (int step = 0; step < 400; ++step) {
    matcher->FillMask(mask);
    if (allowed(end) && random() % 2 == 0) return text;
    // Left to chance, few strings would ever close.
    Token token = closers[random() % closers.size()];
    for (int i = 0; i < 200 && (i == 0 ? random() % 2 == 0 || !allowed(token) : !allowed(token));
         ++i) {
      token = static_cast<Token>(random() % tokenizer.vocab_size());
    }
    for (int i = 0; i < tokenizer.vocab_size() && !allowed(token); ++i) {
      token = (token + 1) % tokenizer.vocab_size();
    }
    if (!matcher->Accept(token)) return "dead end, or a mask that Accept disputes: " + text;
    if (token == end) return text;
    text += tokenizer.BytesOf(token);
  }
  return std::nullopt;
}

}  // namespace
}  // namespace kvrelay

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const auto tokenizer = kvrelay::Tokenizer::Load(std::filesystem::path(argv[1])).value();
  kvrelay::GrammarCompiler compiler(*tokenizer, tokenizer->vocab_size(),
                                    {tokenizer->eos_tokens()[0]});
  std::vector<kvrelay::Token> closers;
  for (const char* text : {"\"", "\"", "]", "}", ",", "\\", "@", "."}) {
    closers.push_back(tokenizer->Encode(text, /*add_special_tokens=*/false)->back());
  }
  std::mt19937 random;
  for (std::string line; std::getline(std::cin, line);) {
    std::promise<kvrelay::GrammarCompiler::Result> promise;
    auto future = promise.get_future();
    compiler.Compile(
        {.text = line}, kvrelay::kNoTenant,
        [promise = std::move(promise)](auto result) mutable { promise.set_value(result); });
    const auto grammar = future.get();
    kvrelay::Json answer = kvrelay::Json::array();
    if (!grammar.ok()) answer = kvrelay::MessageOf(grammar.status());
    for (int i = 0; grammar.ok() && i < std::stoi(argv[2]); ++i) {
      if (auto text = kvrelay::Walk(**grammar, *tokenizer, closers, random))
        answer.push_back(*text);
    }
    std::cout << answer.dump() << '\n';  // It throws if a text is not UTF-8.
  }
}
