#include "common/text/pipeline/encoding.h"

#include <string>

#include "common/base/status.h"

namespace kvrelay {

absl::Status Encoding::AppendText(std::string_view text) {
  return parts_.added_tokens.SplitRaw(text, [&](const TextSegment& segment) {
    return segment.token ? AppendMatch(*segment.token) : AppendRawSegment(segment);
  });
}

absl::Status Encoding::AppendTextWithoutAddedTokens(std::string_view text) {
  KVRELAY_ASSIGN_OR_RETURN(std::string normalized, Normalize(parts_.normalizers, text));
  if (normalized.empty()) return absl::OkStatus();
  return AppendNormalized({std::move(normalized), /*starts_text=*/true});
}

absl::Status Encoding::AppendTokens(std::span<const Token> tokens) {
  if (tokens.size() > num_tokens_left()) return TooManyTokens();
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  return absl::OkStatus();
}

absl::Status Encoding::AppendMatch(Token token) {
  matches_.push_back(token);
  return AppendTokens({&token, 1});
}

absl::Status Encoding::AppendRawSegment(const TextSegment& segment) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, Normalize(parts_.normalizers, segment.text));
  return parts_.added_tokens.SplitNormalized(text, [&](const TextSegment& part) {
    if (part.token) return AppendMatch(*part.token);
    return AppendNormalized({std::string(part.text), segment.starts_text && part.starts_text});
  });
}

absl::Status Encoding::AppendNormalized(Word text) {
  return PreTokenize(parts_.pre_tokenizers, std::move(text), [&](const Word& word) {
    return parts_.bpe.Encode(word.text, max_tokens_, tokens_) ? absl::OkStatus() : TooManyTokens();
  });
}

absl::Status Encoding::TooManyTokens() const {
  return Error(absl::StatusCode::kOutOfRange, "the text has more than ", max_tokens_, " tokens");
}

}  // namespace kvrelay
