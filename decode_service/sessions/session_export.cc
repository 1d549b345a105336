#include "decode_service/sessions/session_export.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/kv/kv_block.h"

namespace kvrelay {
namespace {

constexpr int kMaxPageSize = 4096;

}  // namespace

absl::Status ReadPiece(const PageLoan& pages, const Relayout::Piece& piece, DType dtype,
                       BlockSink sink) {
  const KvGeometry& geometry = pages.store().geometry();
  const int chunk_slots = SlotsPerChunk(geometry, dtype);
  std::string block;
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    for (int done = 0; done < piece.count; done += chunk_slots) {
      const int count = std::min(chunk_slots, piece.count - done), first = piece.first_slot + done;
      block.resize(count * geometry.SlotBytes(dtype));
      pages.store().Gather(pages.Slots(layer, piece.first_token + done, count), dtype,
                           block.data());
      KVRELAY_RETURN_IF_ERROR(sink(layer, {first, first + count}, block));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<SessionExport> SessionExport::Begin(Sessions& sessions,
                                                   const std::vector<std::string>& ids,
                                                   const ExportFormat& format) {
  if (ids.empty() || ids.size() > kMaxStateSequences) {
    return InvalidArgument("an export takes 1 to ", kMaxStateSequences, " sessions, not ",
                           ids.size());
  }
  if (format.is_dense && (format.page_size || format.dtype == DType::kInt8)) {
    return InvalidArgument("the dense format has no page size, and holds floats, not int8");
  }
  if (format.page_size && (*format.page_size < 1 || *format.page_size > kMaxPageSize)) {
    return InvalidArgument("page_size must be from 1 to ", kMaxPageSize, ", not ",
                           *format.page_size);
  }
  SessionExport result(sessions);
  int longest = 0;
  for (const std::string& id : ids) {
    KVRELAY_ASSIGN_OR_RETURN(result.members_.emplace_back(), sessions.table().Find(id));
    longest = std::max(longest, result.members_.back()->snapshot->size());
  }
  if (int64_t{longest} * std::ssize(ids) > kMaxStateTokens) {
    return InvalidArgument(ids.size(), " sessions of up to ", longest,
                           " tokens are too many for one export; take fewer at a time");
  }

  StateManifest& manifest = result.manifest_;
  manifest = {format.is_dense, sessions.engine().model_info().fingerprint,
              sessions.engine().geometry()};
  KvGeometry& geometry = manifest.geometry;
  const bool must_widen = format.is_dense && geometry.dtype == DType::kInt8;
  geometry.dtype = format.dtype.value_or(must_widen ? DType::kF32 : geometry.dtype);
  geometry.page_size =
      format.is_dense ? std::max(longest, 1) : format.page_size.value_or(geometry.page_size);

  Relayout layout = result.LayOut();
  manifest.num_pages = longest > 0 ? layout.num_pages : 0;
  manifest.derived_from_tokens = true;
  for (size_t i = 0; i < ids.size(); ++i) {
    const Session& session = *result.members_[i];
    const Snapshot& snapshot = *session.snapshot;
    manifest.sequences.push_back({std::move(layout.tables[i]), snapshot.tokens,
                                  snapshot.provenance.positions, session.transcript.ToJson()});
    manifest.derived_from_tokens &= snapshot.provenance.is_derived();
  }
  result.pieces_ = std::move(layout.pieces);
  return result;
}

// Sessions that share a page now have the same KV there, wherever it is when it comes to be read.
Relayout SessionExport::LayOut() const {
  const EngineLimits& limits = sessions_.engine().limits();
  std::vector<Footprint> footprints = sessions_.Locate(members_);
  std::vector<PagedSequence> sequences;
  int next_unused_page = limits.num_pages;
  for (size_t i = 0; i < members_.size(); ++i) {
    const int num_tokens = members_[i]->snapshot->size();
    std::vector<PageId>& pages = footprints[i].pages;
    while (std::ssize(pages) < CeilDiv(num_tokens, limits.page_size))
      pages.push_back(next_unused_page++);
    sequences.push_back({pages, num_tokens});
  }
  const int page_size = manifest_.geometry.page_size;
  return manifest_.is_dense ? OnePageEach(sequences, page_size)
                            : SharePages(sequences, limits.page_size, page_size);
}

absl::Status SessionExport::Read(BlockSink sink, const std::stop_token& cancel) const {
  std::shared_ptr<KeptSequence> held;
  int held_index = -1;
  for (const Relayout::Piece& piece : pieces_) {
    if (std::exchange(held_index, piece.sequence) != piece.sequence) {
      if (held) held->pages.reset();
      KVRELAY_ASSIGN_OR_RETURN(held, sessions_.Load(*members_[piece.sequence], cancel));
    }
    KVRELAY_RETURN_IF_ERROR(ReadPiece(*held->pages, piece, manifest_.geometry.dtype, sink));
  }
  return absl::OkStatus();
}

}  // namespace kvrelay
