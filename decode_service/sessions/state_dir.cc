#include "decode_service/sessions/state_dir.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <set>
#include <string>
#include <system_error>

#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/kv/session_kv.h"
#include "decode_service/sessions/record_label.h"
#include "decode_service/sessions/requantized.h"
#include "decode_service/sessions/session_record.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

constexpr int kRecordVersion = 1;

Fingerprint FingerprintOf(const Snapshot& snapshot, const Engine& engine) {
  return FingerprintOfKv(engine.model_info(), {snapshot.provenance.has_long_factors});
}

// A field that is missing is left empty.
Fingerprint ParseRecordFingerprint(const std::string& json) {
  const Json object = ParseJson(json).value_or(Json());
  Fingerprint fingerprint;
  for (const auto& [name, field] : kFingerprintFields) {
    if (const Json* value = FindMember(object, name); value && value->is_string())
      fingerprint.*field = value->get<std::string>();
  }
  return fingerprint;
}

// Returns whether the record's KV has LongRoPE's long factors.
absl::StatusOr<bool> CheckModel(const Fingerprint& theirs, const ModelInfo& model) {
  for (const bool is_long : {false, true}) {
    if (WithOurQuantizer(theirs, model.fingerprint) == FingerprintOfKv(model, {is_long}))
      return is_long;
  }
  return Error(absl::StatusCode::kFailedPrecondition,
               "it belongs to another model: they differ in ",
               DescribeDifferences(theirs, "it", model.fingerprint, "the worker"),
               "; start the worker with that --model and --weights");
}

// FAILED_PRECONDITION for a record that is sound, but not for this worker.
absl::StatusOr<SessionRecord> ReadRecord(const fs::path& path, const Engine& engine) {
  KVRELAY_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(path));
  const auto refusal = [&](const auto&... why) {
    return InvalidArgument(path.string(), ": ", why...);
  };
  const std::string* version = file.FindMetadata("version");
  const std::string* model = file.FindMetadata("fingerprint");
  const std::string* text = file.FindMetadata("session");
  if (!file.has_checksums() || !version || !model || !text) return refusal("it is no session");
  if (*version != Cat(kRecordVersion)) {
    return Error(absl::StatusCode::kFailedPrecondition, "its record has version ", *version,
                 ", and this release reads version ", kRecordVersion, "; use a newer release");
  }
  const Fingerprint stored = ParseRecordFingerprint(*model);
  KVRELAY_ASSIGN_OR_RETURN(const bool has_long_factors, CheckModel(stored, engine.model_info()));
  KVRELAY_ASSIGN_OR_RETURN(std::vector<Token> tokens, file.ReadInts("tokens"));
  std::string sinks;
  if (const TensorFile::Entry* tensor = file.FindTensor("sinks"))
    KVRELAY_RETURN_IF_ERROR(file.Read(*tensor, 0, tensor->size_bytes, sinks));
  absl::StatusOr<SessionRecord> record =
      DecodeRecord(*text, std::move(tokens), sinks, engine.geometry());
  if (!record.ok()) return refusal(record.status().message());
  if (record->session.id != path.stem()) return refusal("it holds session ", record->session.id);
  Provenance& provenance = record->snapshot.provenance;
  provenance.has_long_factors = has_long_factors;
  // A session without a KV file is computed again from its tokens, whichever quantiser stored it.
  const Fingerprint& ours = engine.model_info().fingerprint;
  if (stored.quantization != ours.quantization && !record->kv_file.empty()) {
    provenance.num_derived = provenance.num_unedited = 0;
    WarnOfKeptKv(Cat("session ", record->session.id), stored, ours);
  }
  return record;
}

Session UnreadableSession(const RecordLabel& label, const absl::Status& cause) {
  const bool is_sound = absl::IsFailedPrecondition(cause);
  const std::string message =
      Cat("session ", label.name.empty() ? label.key.id : Cat("\"", label.name, "\""),
          " cannot be opened: ", is_sound ? "" : "its record is damaged: ", cause.message(),
          is_sound ? "" : "; put the file back and restart the worker", ", or delete the session");
  return {.id = label.key.id,
          .name = ToValidUtf8(label.name),
          .tenant = label.key.tenant,
          .ownership = {OwnershipState::kUnreadable},
          .problem =
              Error(is_sound ? cause.code() : absl::StatusCode::kDataLoss, ToValidUtf8(message))};
}

}  // namespace

absl::StatusOr<std::unique_ptr<StateDir>> StateDir::Open(const SessionOptions& options,
                                                         const Engine& engine) {
  KVRELAY_ASSIGN_OR_RETURN(std::unique_ptr<StateFolder> folder,
                           StateFolder::Open(options, engine.model_info().fingerprint));
  return std::unique_ptr<StateDir>(new StateDir(std::move(folder), engine));
}

absl::StatusOr<std::vector<Session>> StateDir::Load() {
  const fs::path& folder = folder_->path();
  const FolderContents contents = ScanStateDir(folder);
  if (contents.error) {
    return Error(absl::StatusCode::kFailedPrecondition, "cannot list the sessions in ",
                 folder.string(), ": ", contents.error.message());
  }
  std::vector<Session> sessions;
  std::map<std::string, std::shared_ptr<KvFile>> files;
  std::set<fs::path> labels;
  bool knows_every_kv_file = true;
  for (const RecordLabel& label : contents.labels) {
    const fs::path path = folder / (label.key.id + kRecordSuffix);
    absl::StatusOr<SessionRecord> record = ReadRecord(path, engine_);
    if (!record.ok()) {
      const SalvagedRecord salvaged = SalvageRecord(path);
      // A fenced record of another model only says that its session has moved, so it is skipped.
      if (salvaged.is_fence && absl::IsFailedPrecondition(record.status())) continue;
      knows_every_kv_file &= absl::IsFailedPrecondition(record.status());
      record = SessionRecord{UnreadableSession(label, record.status()), {}, salvaged.kv_file};
      LogError(record->session.problem.message());
    }
    Session& session = sessions.emplace_back(std::move(record->session));
    if (!record->kv_file.empty()) {
      std::shared_ptr<KvFile>& file = files[record->kv_file];
      if (!file)
        file =
            std::make_shared<KvFile>(folder / fs::path(record->kv_file).filename(), read_errors_);
      ++file->num_records_;
      session.file = file;
      record->snapshot.kv = SessionKv::FromSwapped(file);
    }
    session.snapshot = std::make_shared<Snapshot>(std::move(record->snapshot));
    if (session.has_name()) labels.insert(LabelPath(session));
    // A full disk must not keep the worker from starting, and the record has the name too.
    if (session.has_contents()) write_errors_.Note(WriteLabel(session)).IgnoreError();
  }
  for (const auto& [name, file] : files) {
    // A damaged record may name the file too, so it must never be deleted.
    if (!knows_every_kv_file) ++file->num_records_;
  }
  for (const fs::path& path : contents.files) {
    const fs::path kind = path.extension();
    if ((kind == kKvSuffix && knows_every_kv_file && !files.contains(path.filename())) ||
        (kind == kLabelSuffix && !labels.contains(path)) ||
        kind == TensorFileWriter::kPartialSuffix)
      unlink(path.c_str());
  }
  return sessions;
}

absl::StatusOr<std::shared_ptr<KvFile>> StateDir::SaveKv(const Snapshot& snapshot,
                                                         const PinnedPages& pages) {
  auto file = std::make_shared<KvFile>(folder_->path() / Cat(RandomId(), kKvSuffix), read_errors_);
  KVRELAY_RETURN_IF_ERROR(
      write_errors_.Note(file->Write(FingerprintOf(snapshot, engine_), snapshot, pages)));
  return file;
}

fs::path StateDir::RecordPath(const Session& session) const {
  return folder_->path() / Cat(session.id, kRecordSuffix);
}

fs::path StateDir::LabelPath(const Session& session) const {
  return folder_->path() / RecordLabel{session.key(), session.name}.FileName();
}

absl::Status StateDir::WriteLabel(const Session& session) const {
  const fs::path path = LabelPath(session);
  const int fd = open(path.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0600);
  // A few file systems allow only short names. The session then does without its label.
  if (fd < 0) return errno == ENAMETOOLONG ? absl::OkStatus() : WriteFailure(path, errno);
  close(fd);
  return absl::OkStatus();
}

absl::Status StateDir::WriteRecord(const Session& session, bool& is_in_place) const {
  const Snapshot& snapshot = *session.snapshot;
  std::vector<TensorSpec> specs = {{"tokens", "I32", {snapshot.size()}}};
  const Sinks* const sinks = snapshot.provenance.sinks.get();
  if (sinks) {
    const KvGeometry& g = engine_.geometry();
    const Shape by_layer = {g.num_layers, 2, sinks->num_slots, g.num_heads, g.head_dim};
    specs.push_back({"sinks", "F32", g.is_uniform() ? by_layer : Shape{std::ssize(sinks->kv)}});
  }
  const Metadata metadata = {
      {"format", "session"},
      {"version", Cat(kRecordVersion)},
      {"fingerprint", FingerprintJson(FingerprintOf(snapshot, engine_))},
      {"session", EncodeFields(session, session.file ? session.file->path_.filename() : "")}};
  KVRELAY_ASSIGN_OR_RETURN(
      const std::unique_ptr<TensorFileWriter> writer,
      TensorFileWriter::Create(RecordPath(session), specs, metadata, FileAccess::kOwnerOnly));
  KVRELAY_RETURN_IF_ERROR(writer->Write("tokens", 0, BytesOf(snapshot.tokens)));
  if (sinks) KVRELAY_RETURN_IF_ERROR(writer->Write("sinks", 0, BytesOf(sinks->kv)));
  absl::Status status = writer->Commit();
  is_in_place = writer->is_in_place();
  return status;
}

// Undoes a change that reached the folder, whose sync then failed. The caller is told that nothing
// has changed, so the change must not appear after a restart.
void StateDir::PutBack(const Session& session, const Session* previous) const {
  if (!previous || !(previous->has_contents() || previous->state() == OwnershipState::kFenced)) {
    unlink(RecordPath(session).c_str());
    return;
  }
  bool is_in_place = false;
  const absl::Status status = WriteRecord(*previous, is_in_place);
  if (is_in_place) return;
  LogError("session ", session.id,
           " may show a refused change after a restart: ", status.message());
}

absl::Status StateDir::Save(const Session& session, const Session* previous) {
  const bool had_label = previous && previous->has_name();
  // The record's sync of the folder makes the label durable too.
  absl::Status status = session.has_name() ? WriteLabel(session) : absl::OkStatus();
  bool is_in_place = false;
  if (status.ok()) status = WriteRecord(session, is_in_place);
  // Even after a failure, a crash of the machine could leave this record, which needs its KV.
  if (is_in_place && session.file) ++session.file->num_records_;
  if (!status.ok()) {
    if (is_in_place) PutBack(session, previous);
    if (!had_label) unlink(LabelPath(session).c_str());
    return write_errors_.Note(status);
  }
  if (had_label && !session.has_name()) unlink(LabelPath(*previous).c_str());
  if (previous && previous->file) --previous->file->num_records_;
  return absl::OkStatus();
}

absl::Status StateDir::Remove(const Session& session) {
  std::error_code error;
  fs::remove(RecordPath(session), error);
  if (error) {
    return write_errors_.Note(Error(absl::StatusCode::kFailedPrecondition, "cannot remove ",
                                    RecordPath(session).string(), ": ", error.message()));
  }
  if (absl::Status synced = SyncFolder(folder_->path()); !synced.ok()) {
    PutBack(session, &session);
    return write_errors_.Note(std::move(synced));
  }
  unlink(LabelPath(session).c_str());
  if (session.file) --session.file->num_records_;
  return absl::OkStatus();
}

}  // namespace kvrelay
