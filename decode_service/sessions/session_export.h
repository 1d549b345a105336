#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "common/format/manifest.h"
#include "common/format/relayout.h"
#include "decode_service/sessions/read_piece.h"
#include "decode_service/sessions/sessions.h"

namespace kvrelay {

struct ExportFormat {
  bool is_dense = false;
  std::optional<int> page_size;
  std::optional<DType> dtype;
};

// Exports sessions as one state dict, as they were when the export began. It pins the pages of one
// session at a time, and only while it copies them to a spool, so the sessions need not fit the
// pool together and a slow caller holds no pages.
class SessionExport {
 public:
  static absl::StatusOr<SessionExport> Begin(Sessions& sessions,
                                             const std::vector<std::string>& ids,
                                             const ExportFormat& format, Tenant tenant = kNoTenant,
                                             const std::stop_token& cancel = {});

  const StateManifest& manifest() const { return manifest_; }
  absl::Status Read(BlockSink sink, const std::stop_token& cancel, Urgency urgency = {}) const;

 private:
  explicit SessionExport(const Sessions& sessions) : sessions_(sessions) {}

  std::vector<std::vector<int>> IdentifyPages() const;
  Relayout LayOut() const;
  // Reads some pieces of one session and, `with_state`, its recurrent state.
  absl::Status ReadSession(int index, std::span<const Relayout::Piece> pieces, bool with_state,
                           BlockSink sink, const std::stop_token& cancel, Urgency urgency) const;

  const Sessions& sessions_;
  std::vector<SessionPtr> members_;
  StateManifest manifest_;
  std::vector<Relayout::Piece> pieces_;
};

}  // namespace kvrelay
