#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <cstdint>
#include <span>
#include <vector>

#include "common/kv/kv_ops.h"
#include "kernels/kv_rewrite.h"
#include "kernels/kv_store.h"

namespace kvrelay {

// A SwapInOp whose copy could not be read. The pages of its owner hold nothing usable.
struct SwapInFailure {
  uint64_t owner;
  absl::Status status;
};

// The model's attention, with LongRoPE's short or long factors. An edit rotates keys by it.
using AttentionLookup = absl::FunctionRef<const AttentionSpec&(bool has_long_factors)>;

// Carries out `ops` in order. Only a swap-in can fail, and the later ops still run.
std::vector<SwapInFailure> RunKvOps(std::span<const KvOp> ops, KvStore& store,
                                    AttentionLookup attention);

// The same for a caller that has queued nothing but copies and swap-outs, which cannot fail.
void RunCopies(std::span<const KvOp> ops, KvStore& store);

// Applies `rewrite` to the pages that it names, and to these window pages if `store` has any.
void RewritePool(KvStore& store, KvRewrite rewrite, std::span<const PageId> old_window_pages,
                 std::span<const PageId> new_window_pages);

}  // namespace kvrelay
