#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "common/format/manifest.h"
#include "common/format/relayout.h"
#include "decode_service/sessions/sessions.h"

namespace kvrelay {

struct ExportFormat {
  bool is_dense = false;
  std::optional<int> page_size;
  std::optional<DType> dtype;
};

// Takes some slots of a state dict's layer. It may swap the block away.
using BlockSink = absl::FunctionRef<absl::Status(int layer, SlotRange slots, std::string& block)>;

// Passes on every layer of the piece's tokens, in blocks of bounded size.
absl::Status ReadPiece(const PinnedPages& pages, const Relayout::Piece& piece, DType dtype,
                       BlockSink sink);

// Sessions as one state dict, as they were when it began. It holds the pages of one at a time, so
// they need not fit the pool together, and only while it copies them to a spool.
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
  // All of `pieces` are of one session.
  absl::Status ReadPieces(std::span<const Relayout::Piece> pieces, BlockSink sink,
                          const std::stop_token& cancel, Urgency urgency) const;

  const Sessions& sessions_;
  std::vector<SessionPtr> members_;
  StateManifest manifest_;
  std::vector<Relayout::Piece> pieces_;
};

}  // namespace kvrelay
