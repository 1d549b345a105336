#include "common/engine/request.h"

#include <algorithm>

namespace kvrelay {

Provenance Input::provenance() const {
  Provenance result = history ? history->provenance : Provenance();
  if (history && (closes_gap || num_history_tokens < history->size())) {
    result.Truncate(num_history_tokens);
  }
  if (embeddings) result.NoteEmbeddingAt(embeddings->indices.front());
  return result;
}

FinishReason StopRules::Check(std::span<const Token> output) const {
  const auto ends_output = [output](const std::vector<Token>& sequence) {
    return sequence.size() <= output.size() &&
           std::ranges::equal(sequence, output.last(sequence.size()));
  };
  if (std::ssize(output) > min_tokens && (std::ranges::count(tokens, output.back()) > 0 ||
                                          std::ranges::any_of(sequences, ends_output))) {
    return FinishReason::kStop;
  }
  return std::ssize(output) < max_tokens ? FinishReason::kNone : FinishReason::kLength;
}

int Request::FirstKeptSlot() const {
  if (const auto* exported = std::get_if<ExportTask>(&task)) return exported->first_kept_slot;
  if (const auto* reserve = std::get_if<ReserveTask>(&task)) return reserve->first_kept_slot;
  if (window || is<EditTask>() || !input.provenance().is_derived()) return 0;
  const auto* const fill = std::get_if<FillTask>(&task);
  return fill ? fill->first_kept_slot : kOnlyWindow;
}

}  // namespace kvrelay
