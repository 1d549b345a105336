#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <string>

#include "common/format/positions.h"
#include "common/format/relayout.h"
#include "common/kv/pinned_pages.h"

namespace kvrelay {

// Takes the KV of some slots of one layer of a state dict. It may keep `block` by swapping it away.
using BlockSink = absl::FunctionRef<absl::Status(int layer, SlotRange slots, std::string& block)>;

// Gathers the keys and values of the piece's tokens as `dtype`, and gives it to `sink` in blocks of
// bounded size. OUT_OF_RANGE if a conversion to f16 overflows.
// The layers with a sliding window leave out the first `num_behind_window` of them.
absl::Status ReadPiece(const PinnedPages& pages, const Relayout::Piece& piece, DType dtype,
                       BlockSink sink, int num_behind_window = 0);

// The same for a hybrid's recurrent state, as that of the state dict's `sequence`.
absl::Status ReadState(const PinnedPages& pages, int sequence, BlockSink sink);

// Both, for a state dict that has only the `num_tokens` of `pages`, in their own type.
absl::Status ReadSequence(const PinnedPages& pages, int num_tokens, BlockSink sink,
                          int num_behind_window = 0);

}  // namespace kvrelay
