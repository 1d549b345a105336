// kvrelay-grammar compiles one constraint for a worker, as child_protocol.h describes.

#include <sys/resource.h>
#include <xgrammar/xgrammar.h>

#include <ctime>
#include <iostream>
#include <random>

#include "common/base/status.h"
#include "common/grammar/child_protocol.h"
#include "common/grammar/limits.h"
#include "common/grammar/translate/translate.h"
#include "common/grammar/xgrammar_calls.h"

namespace kvrelay {
namespace {

void LimitThisProcess(rlim_t cpu_seconds, [[maybe_unused]] rlim_t memory_bytes) {
  const auto limit = [](auto resource, rlim_t value) {
    const rlimit both = {value, value};
    setrlimit(resource, &both);  // It fails only if the limit is lower already.
  };
  limit(RLIMIT_CPU, cpu_seconds);
  limit(RLIMIT_CORE, 0);
#ifndef KVRELAY_SANITIZED  // A sanitizer reserves terabytes of addresses.
  limit(RLIMIT_AS, memory_bytes);
#endif
}

// Times the masks along one random text, to refuse most slow grammars before they are used.
absl::Status CheckMaskCost(const xgrammar::CompiledGrammar& grammar, int vocab_size) {
  constexpr int kNumSteps = 128;
  xgrammar::GrammarMatcher matcher(grammar);
  std::vector<uint32_t> mask((vocab_size + 31) / 32);
  std::minstd_rand random;
  const std::clock_t end =
      std::clock() + kNumSteps * kMaxMillisecondsPerMask * CLOCKS_PER_SEC / 1000;
  for (int step = 0; step < kNumSteps; ++step) {
    FillMaskOf(matcher, mask);
    int token = static_cast<int>(random() % vocab_size);
    for (int i = 0; i < vocab_size && (mask[token / 32] >> token % 32 & 1) == 0; ++i) {
      if (++token == vocab_size) token = 0;
    }
    if (!matcher.AcceptToken(token)) {
      if (step == 0 && !matcher.IsCompleted()) return InvalidArgument("no text matches it");
      break;
    }
    if (std::clock() > end) {
      return InvalidArgument("following it takes more than the limit of ", kMaxMillisecondsPerMask,
                             " ms for each token; make it smaller or less ambiguous");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> CompileInput(std::istream& input) {
  const std::vector<std::string> spellings = UnpackStrings(input);
  const std::vector<std::string> triples = UnpackStrings(input);
  SpecialTokens specials;
  for (size_t i = 0; i + 2 < triples.size(); i += 3) {
    specials.spellings[triples[i]] = triples[i + 1];
    specials.ids[triples[i]] = std::stoi(triples[i + 2]);
  }
  const std::vector<std::string> fields = UnpackStrings(input);
  const Constraint constraint{static_cast<Constraint::Kind>(std::stoi(fields.at(0))), fields.at(1),
                              UnpackStrings(input)};

  KVRELAY_ASSIGN_OR_RETURN(const std::string text, TranslateConstraint(constraint, specials));
  // xgrammar's cache lets equal rules share the work.
  xgrammar::GrammarCompiler compiler(TokenizerInfoOf(spellings), /*max_threads=*/1);
  const xgrammar::CompiledGrammar grammar = constraint.kind == Constraint::Kind::kStructuralTag
                                                ? compiler.CompileStructuralTag(text)
                                                : compiler.CompileGrammar(text);
  KVRELAY_RETURN_IF_ERROR(CheckMaskCost(grammar, static_cast<int>(spellings.size())));
  return grammar.SerializeJSON();
}

}  // namespace
}  // namespace kvrelay

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "kvrelay-grammar compiles grammars for the workers, which run it themselves\n";
    return 2;
  }
  std::ios::sync_with_stdio(false);
  try {
    kvrelay::LimitThisProcess(std::stoull(argv[1]), std::stoull(argv[2]));
    const absl::StatusOr<std::string> result = kvrelay::CompileInput(std::cin);
    std::cout << (result.ok() ? *result : kvrelay::MessageOf(result.status())) << std::flush;
    return result.ok() ? kvrelay::kGrammarCompiled : kvrelay::kGrammarRefused;
  } catch (const std::bad_alloc&) {
    return kvrelay::kGrammarOutOfMemory;
  } catch (const std::exception& error) {
    std::cout << error.what() << std::flush;
    return kvrelay::kGrammarRefused;
  }
}
