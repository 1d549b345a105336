// The edits that users ask for, checked against a session of `num_tokens`. With `compacts`, an edit
// closes the gaps that it would leave between positions.
#pragma once

#include <absl/status/statusor.h>

#include <span>

#include "common/kv/kv_edit.h"

namespace kvrelay {

absl::StatusOr<KvEdit> RemoveEdit(SlotRange removed, int num_tokens, bool compacts);
// Keeps the first `offset` tokens, and of the others those at `indices`.
absl::StatusOr<KvEdit> GatherEdit(std::span<const int> indices, int offset, int num_tokens,
                                  bool compacts);
absl::StatusOr<KvEdit> WindowEdit(const Window& window, int num_tokens, bool compacts);

}  // namespace kvrelay
