#include "decode_service/sessions/session_edits.h"

#include "common/base/status.h"
#include "common/engine/validate.h"

namespace kvrelay {

absl::StatusOr<KvEdit> RemoveEdit(SlotRange removed, int num_tokens, bool compacts) {
  if (removed.begin < 0 || removed.begin > removed.end || removed.end > num_tokens) {
    return InvalidArgument("remove needs 0 <= start <= stop <= the session's ", num_tokens,
                           " tokens, not [", removed.begin, ", ", removed.end, ")");
  }
  return Removal(removed, num_tokens, compacts ? Gaps::kCompact : Gaps::kKeep);
}

absl::StatusOr<KvEdit> GatherEdit(std::span<const int> indices, int offset, int num_tokens,
                                  bool compacts) {
  if (offset < 0 || offset > num_tokens) {
    return InvalidArgument("offset must be from 0 to the session's ", num_tokens, " tokens, not ",
                           offset);
  }
  KvEdit edit{{{0, offset}}, compacts ? Gaps::kCompact : Gaps::kKeep};
  for (const int index : indices) {
    const int lowest = edit.kept.back().end;
    if (index < lowest || index >= num_tokens) {
      return InvalidArgument("indices must ascend, from the offset on and below the session's ",
                             num_tokens, " tokens, but ", index, " comes where ", lowest,
                             " or more was due");
    }
    if (index > lowest) edit.kept.push_back({index, index});
    ++edit.kept.back().end;
  }
  return edit;
}

absl::StatusOr<KvEdit> WindowEdit(const Window& window, int num_tokens, bool compacts) {
  KVRELAY_RETURN_IF_ERROR(ValidateWindow(window));
  if (window.capacity() == 0) return InvalidArgument("the window is empty; set sink or recent");
  return Removal(window.Outside(num_tokens), num_tokens, compacts ? Gaps::kMoveSinks : Gaps::kKeep);
}

}  // namespace kvrelay
