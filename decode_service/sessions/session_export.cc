#include "decode_service/sessions/session_export.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/engine/rope_factors.h"

namespace kvrelay {
namespace {

constexpr int kMaxPageSize = 4096;

}  // namespace

absl::StatusOr<SessionExport> SessionExport::Begin(Sessions& sessions,
                                                   const std::vector<std::string>& ids,
                                                   const ExportFormat& format, Tenant tenant,
                                                   const std::stop_token& cancel) {
  if (ids.empty() || ids.size() > kMaxStateSequences) {
    return InvalidArgument("an export takes 1 to ", kMaxStateSequences, " sessions, not ",
                           ids.size());
  }
  if (format.is_dense && (format.page_size || (format.dtype && HasScales(*format.dtype)))) {
    return InvalidArgument("the dense format has no page size, and holds f32, f16 or bf16");
  }
  if (format.page_size && (*format.page_size < 1 || *format.page_size > kMaxPageSize)) {
    return InvalidArgument("page_size must be from 1 to ", kMaxPageSize, ", not ",
                           *format.page_size);
  }
  SessionExport result(sessions);
  int longest = 0;
  for (const std::string& id : ids) {
    KVRELAY_ASSIGN_OR_RETURN(result.members_.emplace_back(),
                             sessions.table().Find({id, tenant}, cancel));
    longest = std::max(longest, result.members_.back()->snapshot->size());
  }
  if (int64_t{longest} * std::ssize(ids) > kMaxStateTokens) {
    return InvalidArgument(ids.size(), " sessions of up to ", longest,
                           " tokens are too many for one export; take fewer at a time");
  }

  StateManifest& manifest = result.manifest_;
  manifest = {.is_dense = format.is_dense, .geometry = sessions.engine().geometry()};
  KvGeometry& geometry = manifest.geometry;
  const bool must_widen = format.is_dense && HasScales(geometry.dtype);
  geometry.dtype = format.dtype.value_or(must_widen ? DType::kF32 : geometry.dtype);
  geometry.page_size =
      format.is_dense ? std::max(longest, 1) : format.page_size.value_or(geometry.page_size);

  Relayout layout = result.LayOut();
  manifest.num_pages = longest > 0 ? layout.num_pages : 0;
  manifest.derived_from_tokens = true;
  const ModelInfo& model = sessions.engine().model_info();
  std::vector<bool> has_long_factors;
  for (size_t i = 0; i < ids.size(); ++i) {
    const Session& session = *result.members_[i];
    const Snapshot& snapshot = *session.snapshot;
    manifest.sequences.push_back({std::move(layout.tables[i]), snapshot.tokens,
                                  snapshot.provenance.positions, session.transcript.ToJson()});
    const Provenance loaded = ProvenanceWhenLoaded(snapshot, model);
    manifest.derived_from_tokens &= loaded.is_derived();
    has_long_factors.push_back(loaded.has_long_factors);
  }
  manifest.fingerprint = FingerprintOfKv(model, has_long_factors);
  result.pieces_ = std::move(layout.pieces);
  return result;
}

// Numbers the sessions' pages so that equal numbers mean equal KV, which is then stored once. If
// all sessions are in the pool, the numbers are the pages' ids. Otherwise pages get negative
// numbers: by the tokens up to their end if the prefix cache could share them, or else by their
// place in a KV file or a host copy.
std::vector<std::vector<int>> SessionExport::IdentifyPages() const {
  const EngineLimits& limits = sessions_.engine().limits();
  std::vector<Footprint> footprints = sessions_.Locate(members_);
  std::vector<Provenance> provenances;
  for (size_t i = 0; i < members_.size(); ++i) {
    const Snapshot& snapshot = *members_[i]->snapshot;
    provenances.push_back(ProvenanceWhenLoaded(snapshot, sessions_.engine().model_info()));
    // KV with the wrong LongRoPE factors is computed again when it is read.
    if (provenances[i].has_long_factors != snapshot.provenance.has_long_factors) {
      footprints[i] = {Residence::kTokens};
    }
    provenances[i].is_foreign = footprints[i].is_foreign;
  }
  const bool are_all_in_pool = std::ranges::count(footprints, Residence::kPool,
                                                  &Footprint::residence) == std::ssize(footprints);
  std::map<std::tuple<const void*, int, std::vector<Token>>, int> numbers;
  std::vector<std::vector<int>> tables;
  for (size_t i = 0; i < members_.size(); ++i) {
    const Session& session = *members_[i];
    const std::vector<Token>& tokens = session.snapshot->tokens;
    const Provenance& provenance = provenances[i];
    const KvFile* const file =
        footprints[i].residence == Residence::kTokens ? nullptr : session.file.get();
    std::vector<int>& table = tables.emplace_back(footprints[i].pages);
    table.resize(CeilDiv(std::ssize(tokens), limits.page_size));
    const auto number = [&](const void* home, int place, std::vector<Token> page_tokens) {
      return numbers.try_emplace({home, place, std::move(page_tokens)}, -1 - std::ssize(numbers))
          .first->second;
    };
    for (int page = 0; !are_all_in_pool && page < std::ssize(table); ++page) {
      const int first = page * limits.page_size,
                end = std::min<int>(tokens.size(), first + limits.page_size);
      if (end <= provenance.NumShareable(end)) {
        const int root = provenance.has_long_factors ? 1 : 0;
        table[page] = number(nullptr, page > 0 ? table[page - 1] : root,
                             {&tokens[first], &tokens[end - 1] + 1});
      } else if (file || footprints[i].residence != Residence::kPool) {
        table[page] = number(file ? static_cast<const void*>(file) : &session, page, {});
      }
    }
  }
  return tables;
}

Relayout SessionExport::LayOut() const {
  const std::vector<std::vector<int>> tables = IdentifyPages();
  std::vector<PagedSequence> sequences;
  for (size_t i = 0; i < members_.size(); ++i)
    sequences.push_back({tables[i], members_[i]->snapshot->size()});
  const int page_size = manifest_.geometry.page_size;
  return manifest_.is_dense
             ? OnePageEach(sequences, page_size)
             : SharePages(sequences, sessions_.engine().limits().page_size, page_size);
}

absl::Status SessionExport::Read(BlockSink sink, const std::stop_token& cancel,
                                 Urgency urgency) const {
  // A hybrid's states must go in the sessions' order, but a session may have no piece of its own.
  const int num_states = sessions_.engine().model_info().is_hybrid() ? std::ssize(members_) : 0;
  int next_state = 0;
  const auto read_states_before = [&](int end) -> absl::Status {
    for (; next_state < std::min(end, num_states); ++next_state) {
      KVRELAY_RETURN_IF_ERROR(
          ReadSession(next_state, {}, /*with_state=*/true, sink, cancel, urgency));
    }
    return absl::OkStatus();
  };
  for (auto first = pieces_.begin(); first != pieces_.end();) {
    const auto end = std::find_if(first, pieces_.end(), [&](const Relayout::Piece& piece) {
      return piece.sequence != first->sequence;
    });
    KVRELAY_RETURN_IF_ERROR(read_states_before(first->sequence));
    const bool with_state = next_state == first->sequence && next_state < num_states;
    KVRELAY_RETURN_IF_ERROR(
        ReadSession(first->sequence, {first, end}, with_state, sink, cancel, urgency));
    if (with_state) ++next_state;
    first = end;
  }
  return read_states_before(num_states);
}

absl::Status SessionExport::ReadSession(int index, std::span<const Relayout::Piece> pieces,
                                        bool with_state, BlockSink sink,
                                        const std::stop_token& cancel, Urgency urgency) const {
  if (members_[index]->snapshot->size() == 0) return absl::OkStatus();
  KVRELAY_ASSIGN_OR_RETURN(
      std::shared_ptr<KeptSequence> loaded,
      sessions_.Load(*members_[index], cancel, FillTask{.first_kept_slot = 0}, urgency));
  const auto read_pages = [&](BlockSink target) -> absl::Status {
    for (const Relayout::Piece& piece : pieces)
      KVRELAY_RETURN_IF_ERROR(ReadPiece(*loaded->pages, piece, manifest_.geometry.dtype, target));
    return with_state ? ReadState(*loaded->pages, index, target) : absl::OkStatus();
  };
  std::optional<Spool> spool(std::in_place, sessions_.spool_space());
  const absl::Status spooled = read_pages([&](int layer, SlotRange slots, std::string& block) {
    return spool->Add(layer, slots, block);
  });
  if (!spooled.ok()) {
    // A worker that is out of disk or memory must still let its sessions be saved elsewhere.
    spool.reset();
    return read_pages(sink);
  }
  loaded->pages.reset();
  loaded.reset();
  std::string bytes;
  for (const Spool::Block& block : spool->blocks()) {
    KVRELAY_RETURN_IF_ERROR(spool->Read(block, bytes));
    KVRELAY_RETURN_IF_ERROR(sink(block.layer, block.slots, bytes));
  }
  return absl::OkStatus();
}

}  // namespace kvrelay
