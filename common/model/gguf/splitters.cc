#include "common/model/gguf/splitters.h"

#include <absl/strings/str_join.h>

#include <algorithm>

#include "common/base/status.h"

namespace kvrelay::gguf {
namespace {

// These are the patterns of the models' own tokenizer.json files.

constexpr std::string_view kLlama3 =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view kQwen2 = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view kQwen35 =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
    R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view kTekken =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr std::string_view kGpt4o =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr Splitter kSplitters[] = {
    {.name = "dbrx", .pattern = kLlama3},
    {.name = "deepseek-r1-qwen", .pattern = kQwen2, .normalizes = true},
    {.name = "gpt-2"},
    {.name = "gpt-4o", .pattern = kGpt4o, .ignores_merges = true},
    {.name = "granite-docling"},
    {.name = "llama-bpe", .pattern = kLlama3, .ignores_merges = true, .adds_bos = true},
    {.name = "llama-v3", .pattern = kLlama3, .ignores_merges = true, .adds_bos = true},
    {.name = "llama3", .pattern = kLlama3, .ignores_merges = true, .adds_bos = true},
    {.name = "mpt", .normalizes = true},
    {.name = "olmo", .normalizes = true},
    {.name = "phi-2"},
    {.name = "pixtral", .pattern = kLlama3, .ignores_merges = true, .adds_bos = true},
    {.name = "qwen2", .pattern = kQwen2, .normalizes = true},
    {.name = "qwen35", .pattern = kQwen35, .normalizes = true},
    {.name = "refact", .isolates_digits = true},
    {.name = "smaug-bpe", .pattern = kLlama3, .ignores_merges = true},
    {.name = "smollm", .isolates_digits = true},
    {.name = "stablelm2", .pattern = kQwen2},
    {.name = "starcoder", .isolates_digits = true},
    {.name = "tekken", .pattern = kTekken, .ignores_merges = true, .adds_bos = true},
};

}  // namespace

const Splitter* FindSplitter(std::string_view name) {
  const auto* const found = std::ranges::find(kSplitters, name, &Splitter::name);
  return found == std::end(kSplitters) ? nullptr : found;
}

std::string ListSplitters() {
  return absl::StrJoin(kSplitters, ", ",
                       [](std::string* out, const Splitter& each) { *out += each.name; });
}

}  // namespace kvrelay::gguf
