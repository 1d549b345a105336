#include "decode_service/sessions/kv_file.h"

#include <algorithm>
#include <string>
#include <system_error>
#include <vector>

#include "common/base/status.h"
#include "common/format/kv_block.h"
#include "decode_service/sessions/read_piece.h"
#include "decode_service/sessions/requantized.h"

namespace kvrelay {
namespace {

// A file holds its own name under this key, which shows if another session's file has replaced it.
constexpr char kOwnNameKey[] = "kv_file";

}  // namespace

KvFile::~KvFile() {
  std::error_code ignored;  // If this fails, the next start removes the file.
  if (num_records_ == 0) std::filesystem::remove(path_, ignored);
}

absl::Status KvFile::Write(const Fingerprint& fingerprint, const Snapshot& snapshot,
                           const PinnedPages& pages) {
  const KvGeometry& geometry = pages.store().geometry();
  const StateManifest manifest =
      OneSequence(fingerprint, geometry, std::vector<Token>(snapshot.size(), kNoToken),
                  snapshot.provenance.positions);
  KVRELAY_ASSIGN_OR_RETURN(StateFileWriter writer,
                           StateFileWriter::Create(path_, manifest, FileAccess::kOwnerOnly,
                                                   {{kOwnNameKey, path_.filename().string()}}));
  KVRELAY_RETURN_IF_ERROR(
      ReadSequence(pages, snapshot.size(), [&](int layer, SlotRange slots, std::string& block) {
        return writer.Write(layer, slots.begin, slots.size(), block);
      }));
  return writer.Commit();
}

absl::Status KvFile::Open(const Fingerprint& fingerprint, std::span<const Token> tokens) {
  const std::lock_guard lock(mutex_);
  if (file_) return absl::OkStatus();
  absl::StatusOr<StateFile> file = StateFile::Open(path_);
  if (!file.ok()) return Report(file.status());
  // Files that earlier releases wrote have their token ids in place of their name.
  const std::string* const own_name = file->FindMetadata(kOwnNameKey);
  const std::vector<Token>& held = file->manifest().sequences[0].tokens;
  const std::optional<Fingerprint>& stored = file->manifest().fingerprint;
  if (!stored || WithOurQuantizer(*stored, fingerprint) != fingerprint ||
      held.size() < tokens.size() ||
      !(own_name ? *own_name == path_.filename().string()
                 : std::equal(tokens.begin(), tokens.end(), held.begin()))) {
    return Report(InvalidArgument(path_.string(), " holds other KV than this session's"));
  }
  file_ = *std::move(file);
  return absl::OkStatus();
}

absl::Status KvFile::SwapIn(SlotRange slots, PageLists pages, StateId state, KvStore& store) const {
  if (slots.end > file_->manifest().sequences[0].size())
    return Report(InvalidArgument(path_.string(), " holds less KV than this session's"));
  const KvGeometry& geometry = file_->manifest().geometry;
  std::string block;
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    const LayerShape shape = geometry.ShapeOf(layer);
    if (shape.is_recurrent()) {
      KVRELAY_RETURN_IF_ERROR(Report(file_->Read(layer, {0, 1}, block)));
      store.Scatter({{&state, 1}, layer, 0, 1}, DType::kF32, block.data());
    }
    if (!shape.has_pages()) continue;
    const int chunk_slots = SlotsPerChunk(shape, geometry.dtype);
    for (int first = slots.begin; first < slots.end; first += chunk_slots) {
      const int count = std::min(chunk_slots, slots.end - first);
      KVRELAY_RETURN_IF_ERROR(Report(file_->Read(layer, {first, first + count}, block)));
      store.Scatter(pages.Slots(store.geometry(), layer, first, count), geometry.dtype,
                    block.data());
    }
  }
  return absl::OkStatus();
}

absl::Status KvFile::Report(const absl::Status& cause) const {
  // A lack of descriptors or memory says nothing about the file.
  if (cause.ok() || absl::IsResourceExhausted(cause)) return read_errors_.Note(cause);
  return read_errors_.Note(Error(absl::StatusCode::kDataLoss, kKvFileIsDamaged, ": ",
                                 cause.message(),
                                 "; put the file back, or clear or delete the session"));
}

}  // namespace kvrelay
