#include "common/kv/provenance.h"

#include <utility>

namespace kvrelay {

Provenance Provenance::OfImport(Positions positions, bool is_edited, bool has_long_factors) {
  return {.num_derived = 0,
          .num_unedited = is_edited ? 0 : kAll,
          .positions = std::move(positions),
          .has_long_factors = has_long_factors,
          .is_foreign = true};
}

void Provenance::LimitTo(std::span<const Token> tokens) {
  for (int slot = 0; slot < std::min<int>(tokens.size(), num_derived); ++slot) {
    if (tokens[slot] == kNoToken || positions.At(slot) != slot) num_derived = slot;
  }
}

void Provenance::Truncate(int num_slots) {
  positions.Truncate(num_slots);
  if (num_slots <= num_derived) num_derived = kAll;
  if (num_slots <= num_unedited) num_unedited = kAll;
  if (sinks && num_slots < sinks->num_slots) sinks.reset();
}

}  // namespace kvrelay
