#include "decode_service/sessions/state_dir.h"

#include <algorithm>
#include <map>

#include "common/base/log.h"
#include "common/base/random.h"
#include "common/kv/kv_block.h"
#include "decode_service/sessions/session_export.h"
#include "decode_service/sessions/session_record.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

constexpr char kRecordSuffix[] = ".session";
constexpr char kKvSuffix[] = ".kv";
constexpr int kRecordVersion = 1;

absl::StatusOr<SessionRecord> ReadRecord(const fs::path& path, const Engine& engine) {
  KVRELAY_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(path));
  const auto refusal = [&](const auto&... why) {
    return InvalidArgument(path.string(), ": ", why...);
  };
  const std::string* version = file.FindMetadata("version");
  const std::string* model = file.FindMetadata("fingerprint");
  const std::string* text = file.FindMetadata("session");
  if (!file.has_checksums() || !version || !model || !text) return refusal("it is no session");
  if (*version != Cat(kRecordVersion)) return refusal("it has version ", *version);
  if (*model != FingerprintJson(engine.model_info().fingerprint))
    return refusal("it belongs to another model");
  KVRELAY_ASSIGN_OR_RETURN(std::vector<Token> tokens, file.ReadInts("tokens"));
  std::string_view sinks;
  if (const Tensor* tensor = file.FindTensor("sinks"))
    sinks = {reinterpret_cast<const char*>(tensor->bytes.data()), tensor->bytes.size()};
  absl::StatusOr<SessionRecord> record =
      DecodeRecord(*text, std::move(tokens), sinks, engine.geometry());
  if (!record.ok()) return refusal(record.status().message());
  if (record->session.id != path.stem()) return refusal("it holds session ", record->session.id);
  return record;
}

// The folder may hold other things than ours.
bool IsOurs(const fs::path& path) {
  const std::string name = path.filename();
  const size_t dot = name.find_first_not_of("0123456789abcdef");
  return dot >= 16 && dot != std::string::npos &&
         (name.substr(dot).starts_with(kRecordSuffix) || name.substr(dot).starts_with(kKvSuffix));
}

}  // namespace

KvFile::~KvFile() {
  std::error_code ignored;  // the next start clears it away
  if (num_records_ == 0) fs::remove(path_, ignored);
}

absl::Status KvFile::Open(const Fingerprint& fingerprint, int num_slots) {
  const std::lock_guard lock(mutex_);
  if (!file_) {
    absl::StatusOr<StateFile> file = StateFile::Open(path_);
    if (!file.ok()) return absl::DataLossError(file.status().message());
    file_ = *std::move(file);
  }
  const StateManifest& manifest = file_->manifest();
  if (manifest.fingerprint == fingerprint && manifest.sequences[0].size() >= num_slots) {
    return absl::OkStatus();
  }
  return Error(absl::StatusCode::kDataLoss, path_.string(), " holds other KV than this session's");
}

void KvFile::Restore(SlotRange slots, std::span<const PageId> pages, KvStore& store) const {
  const KvGeometry& geometry = file_->manifest().geometry;
  const int chunk_slots = SlotsPerChunk(geometry, geometry.dtype);
  std::string block;
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    for (int first = slots.begin; first < slots.end; first += chunk_slots) {
      const int count = std::min(chunk_slots, slots.end - first);
      file_->Read(layer, {first, first + count}, block);
      store.Scatter({pages, layer, first, count}, geometry.dtype, block.data());
    }
  }
}

absl::StatusOr<std::unique_ptr<StateDir>> StateDir::Open(const fs::path& folder, Engine& engine) {
  std::error_code error;
  if (fs::create_directories(folder, error)) fs::permissions(folder, fs::perms::owner_all, error);
  if (error)
    return InvalidArgument("cannot make --state-dir ", folder.string(), ": ", error.message());
  std::unique_ptr<StateDir> dir(new StateDir(folder, engine));
  KVRELAY_ASSIGN_OR_RETURN(const bool is_ours, dir->lock_.TryAcquire());
  if (is_ours) return dir;
  return Error(absl::StatusCode::kFailedPrecondition, "another worker is using --state-dir ",
               folder.string(), "; give each its own");
}

std::vector<Session> StateDir::Load() {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator it(folder_, error), end; !error && it != end; it.increment(error)) {
    if (IsOurs(it->path())) paths.push_back(it->path());
  }
  bool has_read_all = !error;
  std::vector<Session> sessions;
  std::map<std::string, std::shared_ptr<KvFile>> files;
  for (const fs::path& path : paths) {
    if (path.extension() != kRecordSuffix) continue;
    absl::StatusOr<SessionRecord> record = ReadRecord(path, engine_);
    if (!record.ok()) {
      LogWarning("leaving a session on disk unopened: ", record.status().message());
      has_read_all = false;
      continue;
    }
    Session& session = sessions.emplace_back(std::move(record->session));
    if (!record->kv_file.empty()) {
      std::shared_ptr<KvFile>& file = files[record->kv_file];
      if (!file) file = std::make_shared<KvFile>(folder_ / fs::path(record->kv_file).filename());
      ++file->num_records_;
      session.file = file;
      engine_.Call([&](Shelf& shelf, Model&) { record->snapshot.kv = shelf.Keep(file); });
    }
    session.snapshot = std::make_shared<Snapshot>(std::move(record->snapshot));
  }
  for (const auto& [name, file] : files) {
    // A record that could not be read may name it too.
    if (!has_read_all) ++file->num_records_;
  }
  for (const fs::path& path : paths) {
    const bool is_orphan =
        has_read_all && path.extension() == kKvSuffix && !files.contains(path.filename());
    if (is_orphan || path.extension() == TensorFileWriter::kPartialSuffix) fs::remove(path, error);
  }
  return sessions;
}

absl::StatusOr<std::shared_ptr<KvFile>> StateDir::SaveKv(const Snapshot& snapshot,
                                                         const PageLoan& pages) {
  const KvGeometry& geometry = engine_.geometry();
  const StateManifest manifest = OneSequence(engine_.model_info().fingerprint, geometry,
                                             snapshot.tokens, snapshot.provenance.positions);
  auto file = std::make_shared<KvFile>(folder_ / Cat(RandomId(), kKvSuffix));
  KVRELAY_ASSIGN_OR_RETURN(StateFileWriter writer, StateFileWriter::Create(file->path_, manifest));
  KVRELAY_RETURN_IF_ERROR(ReadPiece(pages, {0, 0, snapshot.size(), 0}, geometry.dtype,
                                    [&](int layer, SlotRange slots, std::string& block) {
                                      return writer.Write(layer, slots.begin, slots.size(), block);
                                    }));
  KVRELAY_RETURN_IF_ERROR(writer.Commit());
  return file;
}

fs::path StateDir::RecordPath(const Session& session) const {
  return folder_ / Cat(session.id, kRecordSuffix);
}

absl::Status StateDir::Save(const Session& session, const Session* previous) {
  const Snapshot& snapshot = *session.snapshot;
  std::vector<TensorSpec> specs = {{"tokens", "I32", {snapshot.size()}}};
  const Sinks* const sinks = snapshot.provenance.sinks.get();
  if (sinks) {
    const KvGeometry& g = engine_.geometry();
    specs.push_back({"sinks", "F32", {g.num_layers, 2, sinks->num_slots, g.num_heads, g.head_dim}});
  }
  const Metadata metadata = {
      {"format", "session"},
      {"version", Cat(kRecordVersion)},
      {"fingerprint", FingerprintJson(engine_.model_info().fingerprint)},
      {"session", EncodeFields(session, session.file ? session.file->path_.filename() : "")}};
  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<TensorFileWriter> writer,
                           TensorFileWriter::Create(RecordPath(session), specs, metadata));
  KVRELAY_RETURN_IF_ERROR(writer->Write("tokens", 0, BytesOf(snapshot.tokens)));
  if (sinks) KVRELAY_RETURN_IF_ERROR(writer->Write("sinks", 0, BytesOf(sinks->kv)));
  KVRELAY_RETURN_IF_ERROR(writer->Commit());

  if (session.file) ++session.file->num_records_;
  if (previous && previous->file) --previous->file->num_records_;
  return absl::OkStatus();
}

absl::Status StateDir::Remove(const Session& session) {
  std::error_code error;
  fs::remove(RecordPath(session), error);
  if (error) {
    return Error(absl::StatusCode::kFailedPrecondition, "cannot remove ",
                 RecordPath(session).string(), ": ", error.message());
  }
  SyncFolder(folder_);
  if (session.file) --session.file->num_records_;
  return absl::OkStatus();
}

}  // namespace kvrelay
