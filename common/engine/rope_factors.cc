#include "common/engine/rope_factors.h"

#include <algorithm>
#include <span>

#include "common/engine/request.h"
#include "common/engine/sequence.h"

namespace kvrelay {
namespace {

// Attention sees only distances, so a sequence is as long as the positions that it spans. A window
// therefore stays short if it fits the original context, however far its positions have moved.
int SpanOf(const Positions& positions, int num_slots) {
  return num_slots == 0 ? 0 : positions.At(num_slots - 1) + 1 - positions.At(0);
}

// The span of a window of `num_slots`, with the gap that may lie before its next token.
int SpanOfWindow(const Positions& positions, int num_slots) {
  return positions.At(num_slots) - positions.At(0);
}

bool AreInputsKnown(std::span<const Token> tokens, const Embeddings* embeddings) {
  return std::ranges::count(tokens, kNoToken) == (embeddings ? std::ssize(embeddings->indices) : 0);
}

std::optional<Provenance> Switch(const Provenance& before, bool wants_long,
                                 std::span<const Token> tokens, const Embeddings* embeddings) {
  if (wants_long == before.has_long_factors || !AreInputsKnown(tokens, embeddings)) {
    return std::nullopt;
  }
  // Long factors serve any length, so KV that an edit has shortened is kept as the edit left it.
  const int size = std::ssize(tokens);
  if (!wants_long && before.num_unedited < size) return std::nullopt;

  Provenance after{.positions = before.positions, .has_long_factors = wants_long};
  if (!after.positions.is_plain()) {
    int num_in_place = 0;
    while (num_in_place < size && after.positions.At(num_in_place) == num_in_place) ++num_in_place;
    after.num_derived = after.num_unedited = num_in_place;
  }
  if (embeddings) after.NoteEmbeddingAt(embeddings->indices.front());
  return after;
}

}  // namespace

std::optional<Provenance> SwitchFactors(const Sequence& sequence, int original_context) {
  // A window spans no more after its first shift than before it.
  if (original_context == ModelInfo::kNoOriginalContext || sequence.num_dropped > 0) {
    return std::nullopt;
  }
  const Positions& positions = sequence.provenance.positions;
  const int span = sequence.window ? SpanOfWindow(positions, sequence.num_wanted_slots())
                                   : SpanOf(positions, sequence.num_wanted_slots());
  return Switch(sequence.provenance, span > original_context, sequence.tokens,
                sequence.embeddings.get());
}

Provenance ProvenanceWhenLoaded(const Snapshot& snapshot, const ModelInfo& model) {
  const Provenance& provenance = snapshot.provenance;
  const bool wants_long = SpanOf(provenance.positions, snapshot.size()) > model.original_context();
  return Switch(provenance, wants_long, snapshot.tokens, nullptr).value_or(provenance);
}

int RoomWithItsFactors(const Request& request, const ModelInfo& model) {
  if (!model.long_rope) return kNoFactorLimit;
  const Provenance provenance = request.input.provenance();
  const int num_tokens = std::ssize(request.input.tokens);
  const bool grows = request.generate() || num_tokens > request.input.num_history_tokens;
  if (!grows || provenance.has_long_factors ||
      AreInputsKnown(request.input.tokens, request.input.embeddings.get())) {
    return kNoFactorLimit;
  }
  if (request.window) {
    const int num_slots =
        std::max<int>(request.window->capacity(), request.input.num_history_tokens);
    if (SpanOfWindow(provenance.positions, num_slots) <= model.original_context()) {
      return kNoFactorLimit;
    }
  }
  return model.original_context() - SpanOfWindow(provenance.positions, num_tokens);
}

}  // namespace kvrelay
