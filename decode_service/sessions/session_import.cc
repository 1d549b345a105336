#include "decode_service/sessions/session_import.h"

#include <algorithm>
#include <span>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/engine/validate.h"
#include "common/format/kv_block.h"
#include "decode_service/sessions/requantized.h"

namespace kvrelay {
namespace {

template <typename... Pieces>
absl::Status WrongModel(const Pieces&... pieces) {
  return Error(absl::StatusCode::kFailedPrecondition, pieces...);
}

// Whether each sequence has LongRoPE's long factors, or nullopt for another model's KV.
std::optional<std::vector<bool>> FactorsOf(const StateManifest& manifest, const ModelInfo& model) {
  std::vector<int> ends;
  for (const StateSequence& each : manifest.sequences)
    ends.push_back(each.size() > 0 ? each.positions.At(each.size() - 1) + 1 : 0);
  if (!manifest.fingerprint) return FactorsOfKv(model, std::nullopt, ends);
  return FactorsOfKv(model, WithOurQuantizer(*manifest.fingerprint, model.fingerprint), ends);
}

// For a state dict that CheckOrigin() has accepted. requantized.h says what becomes of its KV.
bool IsFromAnotherQuantizer(const StateManifest& manifest, const ModelInfo& model) {
  return manifest.fingerprint &&
         manifest.fingerprint->quantization != model.fingerprint.quantization;
}

bool DoTokensDetermineKv(const StateManifest& manifest) {
  return manifest.derived_from_tokens &&
         std::ranges::all_of(manifest.sequences, [](const StateSequence& each) {
           return each.positions.is_plain() && std::ranges::count(each.tokens, kNoToken) == 0;
         });
}

absl::Status CheckOrigin(const StateManifest& manifest, bool trusts_geometry,
                         const ModelInfo& model) {
  if (!FactorsOf(manifest, model)) {
    return WrongModel(
        "the state dict is from another model; they differ in ",
        DescribeDifferences(*manifest.fingerprint, "it", model.fingerprint, "the worker"));
  }
  const KvGeometry& theirs = manifest.geometry;
  if (const KvGeometry ours = model.Geometry(theirs.page_size, theirs.dtype);
      !theirs.HasSameLayers(ours)) {
    return WrongModel("the state dict has ", DescribeLayers(theirs), ", and the model ",
                      DescribeLayers(ours));
  }
  if (manifest.fingerprint || trusts_geometry) return absl::OkStatus();
  return WrongModel(
      "the state dict has no fingerprint, so nothing shows that this model made it; if it did, say "
      "so with trust_geometry (--trust-geometry). If it was cut from an export, make it with "
      "kvrelay.carry_positions instead, which keeps the fingerprint and the positions");
}

absl::Status CheckSequence(const StateSequence& sequence, const Engine& engine) {
  const ModelInfo& model = engine.model_info();
  KVRELAY_RETURN_IF_ERROR(ValidateLength(sequence.size(), engine.limits().KeepingAllPages()));
  if (!model.has_rope() && sequence.positions.At(sequence.size()) > model.max_context) {
    return InvalidArgument("its positions pass the model's limit of ", model.max_context);
  }
  if (!sequence.positions.is_plain()) {
    KVRELAY_RETURN_IF_ERROR(RequireOnlyPages(model, "a gap in its positions"));
  }
  for (const Token& token : sequence.tokens) {
    if (token != kNoToken)
      KVRELAY_RETURN_IF_ERROR(ValidateTokens("tokens", {&token, 1}, model.vocab_size));
  }
  return absl::OkStatus();
}

// Slots of the state dict, and the slots of the reserved pages that they go to.
struct SlotCopy {
  int from;
  int to;
  int count;
};

// Returns the copies in ascending order of `from`. The sequences have pages of `page_size`.
std::vector<SlotCopy> PlanCopies(std::span<const PagedSequence> sequences, int page_size,
                                 const Relayout& layout) {
  std::vector<SlotCopy> copies;
  for (const Relayout::Piece& piece : layout.pieces) {
    for (int done = 0, count = 0; done < piece.count; done += count) {
      const int token = piece.first_token + done;
      count = std::min(piece.count - done, page_size - token % page_size);
      const int page = sequences[piece.sequence].pages[token / page_size];
      const SlotCopy copy{page * page_size + token % page_size, piece.first_slot + done, count};
      SlotCopy* const last = copies.empty() ? nullptr : &copies.back();
      if (last && last->from + last->count == copy.from && last->to + last->count == copy.to) {
        last->count += count;
      } else {
        copies.push_back(copy);
      }
    }
  }
  std::ranges::sort(copies, {}, &SlotCopy::from);
  return copies;
}

absl::Status ApplyCopies(std::span<const SlotCopy> copies, const Spool& spool,
                         const KvGeometry& geometry, const PinnedPages& pages) {
  // How far one layer has got through the copies. Its blocks come in ascending order too.
  struct Sweep {
    size_t next = 0;
    std::vector<SlotCopy> unfinished;  // The copies before `next` that a later block continues.
  };
  std::vector<Sweep> sweeps(geometry.num_layers);
  std::string bytes;
  for (const Spool::Block& block : spool.blocks()) {
    if (!geometry.ShapeOf(block.layer).has_pages()) continue;
    const SlotRange slots = block.slots;
    auto& [next, unfinished] = sweeps[block.layer];
    while (next < copies.size() && copies[next].from < slots.end)
      unfinished.push_back(copies[next++]);
    if (!unfinished.empty()) KVRELAY_RETURN_IF_ERROR(spool.Read(block, bytes));
    for (const SlotCopy& copy : unfinished) {
      const int begin = std::max(slots.begin, copy.from),
                end = std::min(slots.end, copy.from + copy.count);
      if (begin >= end) continue;
      ScatterPart(bytes, geometry.dtype, begin - slots.begin,
                  pages.Slots(block.layer, copy.to + (begin - copy.from), end - begin),
                  pages.store());
    }
    std::erase_if(unfinished,
                  [&](const SlotCopy& copy) { return copy.from + copy.count <= slots.end; });
  }
  return absl::OkStatus();
}

// Writes the recurrent state of the state dict's `sequence`, if it has one.
absl::Status CopyState(int sequence, const Spool& spool, const PinnedPages& pages) {
  const KvGeometry& geometry = pages.store().geometry();
  std::string bytes;
  for (const Spool::Block& block : spool.blocks()) {
    if (block.slots.begin != sequence || !geometry.ShapeOf(block.layer).is_recurrent()) continue;
    KVRELAY_RETURN_IF_ERROR(spool.Read(block, bytes));
    pages.store().Scatter(pages.FinalState(block.layer), DType::kF32, bytes.data());
  }
  return absl::OkStatus();
}

Snapshot SnapshotOf(const StateSequence& sequence, const StateManifest& manifest,
                    const ModelInfo& model, bool has_long_factors) {
  // A state dict without a fingerprint was made by other software, whose user vouches for it.
  const bool may_be_edited = manifest.fingerprint && !manifest.derived_from_tokens;
  const bool is_edited =
      may_be_edited || !sequence.positions.is_plain() || IsFromAnotherQuantizer(manifest, model);
  return {sequence.tokens, Provenance::OfImport(sequence.positions, is_edited, has_long_factors)};
}

}  // namespace

absl::StatusOr<std::unique_ptr<SessionImport>> SessionImport::Begin(Sessions& sessions,
                                                                    StateManifest manifest,
                                                                    const ImportTarget& target,
                                                                    const std::stop_token& cancel) {
  Engine& engine = sessions.engine();
  KVRELAY_RETURN_IF_ERROR(CheckOrigin(manifest, target.trusts_geometry, engine.model_info()));
  for (int i = 0; i < std::ssize(manifest.sequences); ++i) {
    KVRELAY_RETURN_IF_ERROR(
        Annotate(CheckSequence(manifest.sequences[i], engine), Cat("sequence ", i)));
  }
  std::unique_ptr<SessionImport> import(new SessionImport(sessions, std::move(manifest), target));
  import->has_long_factors_ = *FactorsOf(import->manifest_, engine.model_info());
  KVRELAY_RETURN_IF_ERROR(import->PrepareSessions(cancel));
  return import;
}

absl::Status SessionImport::PrepareSessions(const std::stop_token& cancel) {
  const size_t batch_size = manifest_.sequences.size();
  SessionPtr filled;
  if (!target_.session_id.empty()) {
    if (!target_.names.empty()) return InvalidArgument("give session_id or names, not both");
    if (batch_size != 1) {
      return InvalidArgument("the state dict holds ", batch_size,
                             " sequences, so it cannot replace one session; give each a new name");
    }
    KVRELAY_ASSIGN_OR_RETURN(filled,
                             sessions_.table().Find({target_.session_id, target_.tenant}, cancel));
    KVRELAY_RETURN_IF_ERROR(CheckMayFill(*filled));
  } else if (!target_.names.empty() && target_.names.size() != batch_size) {
    return InvalidArgument("the state dict holds ", batch_size, " sequences, but there are ",
                           target_.names.size(), " names");
  }
  int64_t num_tokens = 0;
  for (size_t i = 0; i < batch_size; ++i) {
    Session& draft = drafts_.emplace_back(sessions_.Blank(
        target_.names.empty() ? "" : target_.names[i], target_.ttl_seconds, target_.tenant));
    draft.creation_key = target_.retry_key;
    draft.creation_index = static_cast<int>(i);
    if (!filled) KVRELAY_RETURN_IF_ERROR(sessions_.table().CheckNew(draft));
    KVRELAY_ASSIGN_OR_RETURN(draft.transcript,
                             Transcript::FromJson(manifest_.sequences[i].chat_json));
    num_tokens += manifest_.sequences[i].size();
  }
  return sessions_.table().CheckRoom(num_tokens, filled.get());
}

absl::Status SessionImport::CheckMayFill(const Session& session) const {
  const bool is_empty = session.snapshot->size() == 0 && session.transcript.messages.empty();
  if (is_empty || target_.replaces || session.HasChange(target_.retry_key)) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, "session \"",
               session.name.empty() ? session.id : session.name, "\" has ",
               session.snapshot->size(), " tokens and ", session.transcript.messages.size(),
               " messages, which the import would destroy; import under a new name, or allow it "
               "with replace (--replace)");
}

absl::Status SessionImport::Write(int layer, int first, int count, std::string_view block) {
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<SlotRange> parts,
                           coverage_.Add(layer, first, count, std::ssize(block)));
  const KvGeometry& geometry = manifest_.geometry;
  for (const SlotRange part : parts) {
    if (part.size() == count) return spool_->Add(layer, part, block);
    KVRELAY_RETURN_IF_ERROR(spool_->Add(layer, part,
                                        SliceBlock(block, geometry.ShapeOf(layer), geometry.dtype,
                                                   part.begin - first, part.size())));
  }
  return absl::OkStatus();
}

absl::Status SessionImport::LoadKv(const std::stop_token& cancel) {
  KVRELAY_RETURN_IF_ERROR(coverage_.CheckComplete());
  if (const ModelInfo& model = sessions_.engine().model_info();
      IsFromAnotherQuantizer(manifest_, model)) {
    if (DoTokensDetermineKv(manifest_)) {
      KeepOnlyTokens();
      return absl::OkStatus();
    }
    WarnOfKeptKv("an imported state dict", *manifest_.fingerprint, model.fingerprint);
  }
  // Half of the pool is left to other requests, unless the sequences are so long that their forks
  // would then have no room to share their pages.
  const EngineLimits& limits = sessions_.engine().limits();
  int longest = 0;
  for (const StateSequence& each : manifest_.sequences) longest = std::max(longest, each.size());
  const int max_pages = std::clamp<int64_t>(2 * CeilDiv(longest, limits.page_size),
                                            limits.num_pages / 2, limits.num_pages);
  KVRELAY_RETURN_IF_ERROR(LoadSequences(0, std::ssize(drafts_), max_pages, cancel));
  spool_.reset();
  return absl::OkStatus();
}

void SessionImport::KeepOnlyTokens() {
  for (size_t i = 0; i < drafts_.size(); ++i) {
    drafts_[i].snapshot = std::make_shared<Snapshot>(
        Snapshot{manifest_.sequences[i].tokens, {.has_long_factors = has_long_factors_[i]}});
  }
  spool_.reset();
}

absl::Status SessionImport::LoadSequences(int first, int end, int max_pages,
                                          const std::stop_token& cancel) {
  Engine& engine = sessions_.engine();
  const int page_size = manifest_.geometry.page_size;
  std::vector<PagedSequence> sequences;
  for (int i = first; i < end; ++i)
    sequences.push_back({manifest_.sequences[i].pages, manifest_.sequences[i].size()});
  const Relayout layout = SharePages(sequences, page_size, engine.limits().page_size);
  // Reserved pages come with one recurrent state, so a hybrid's sequences are loaded one by one.
  if ((layout.num_pages > max_pages || engine.model_info().is_hybrid()) && end - first > 1) {
    const int middle = first + (end - first) / 2;
    KVRELAY_RETURN_IF_ERROR(LoadSequences(first, middle, max_pages, cancel));
    return LoadSequences(middle, end, max_pages, cancel);
  }
  const std::vector<SlotCopy> copies = PlanCopies(sequences, page_size, layout);
  KVRELAY_ASSIGN_OR_RETURN(
      const PinnedPages pages,
      engine.ReservePages(layout.num_pages, cancel, target_.urgency, target_.tenant));
  KVRELAY_RETURN_IF_ERROR(ApplyCopies(copies, *spool_, manifest_.geometry, pages));
  KVRELAY_RETURN_IF_ERROR(CopyState(first, *spool_, pages));
  // Each session gets its file before the next is adopted. The pages stay pinned meanwhile, so a
  // request that is short of pages would swap out every session without a file, and gain nothing.
  for (int i = first; i < end; ++i) {
    KVRELAY_RETURN_IF_ERROR(sessions_.Adopt(
        drafts_[i],
        SnapshotOf(manifest_.sequences[i], manifest_, engine.model_info(), has_long_factors_[i]),
        pages, layout.tables[i - first]));
  }
  return absl::OkStatus();
}

absl::StatusOr<SessionPtr> SessionImport::Fill(const std::stop_token& cancel) {
  SessionTable& table = sessions_.table();
  KVRELAY_ASSIGN_OR_RETURN(SessionTable::Claim claim,
                           table.Acquire({target_.session_id, target_.tenant}, cancel));
  Session next = claim.session();
  if (next.HasChange(target_.retry_key)) return table.Find(next.key());
  // A turn may have come while the state dict was on its way.
  KVRELAY_RETURN_IF_ERROR(CheckMayFill(next));
  next.NoteChange(target_.retry_key);
  next.ttl_seconds = target_.ttl_seconds.value_or(next.ttl_seconds);
  next.snapshot = std::move(drafts_[0].snapshot);
  next.transcript = std::move(drafts_[0].transcript);
  next.file = std::move(drafts_[0].file);
  return claim.Commit(std::move(next));
}

absl::StatusOr<std::vector<SessionPtr>> SessionImport::Commit(const std::stop_token& cancel) {
  if (cancel.stop_requested()) return CallerCancelled();
  SessionTable& table = sessions_.table();
  std::vector<SessionPtr> imported;
  for (Session& draft : drafts_) {
    const absl::StatusOr<SessionPtr> session =
        target_.session_id.empty() ? table.Add(std::move(draft)) : Fill(cancel);
    if (session.ok()) {
      imported.push_back(*session);
      continue;
    }
    for (const SessionPtr& added : imported) {
      absl::StatusOr<SessionTable::Claim> claim = table.Acquire(added->key(), {});
      if (claim.ok()) claim->Remove().IgnoreError();
    }
    return session.status();
  }
  return imported;
}

}  // namespace kvrelay
