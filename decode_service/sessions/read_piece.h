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

// Gathers every layer of the piece's tokens as `dtype`, and gives it to `sink` in blocks of bounded
// size. OUT_OF_RANGE if a conversion to f16 overflows.
absl::Status ReadPiece(const PinnedPages& pages, const Relayout::Piece& piece, DType dtype,
                       BlockSink sink);

}  // namespace kvrelay
