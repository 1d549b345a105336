// The client's calls on sessions and state-dict files.
#include <algorithm>

#include "client/connection.h"
#include "common/base/units.h"
#include "common/format/kv_block.h"
#include "common/format/state_file.h"
#include "common/net/state_proto.h"
#include "kvrelay/v1/prefill.grpc.pb.h"
#include "kvrelay/v1/session.grpc.pb.h"

namespace kvrelay {
namespace {

using SessionStub = v1::SessionService::Stub;

// Writes the manifest and the chunks of a stream to a file, and ignores its other messages. A
// new manifest starts the file again.
class FileSink {
 public:
  explicit FileSink(std::filesystem::path path) : path_(std::move(path)) {}

  template <typename Message>
  absl::Status Take(const Message& message) {
    if (message.has_manifest()) {
      KVRELAY_ASSIGN_OR_RETURN(const StateManifest manifest, FromProto(message.manifest()));
      writer_.reset();
      geometry_ = manifest.geometry;
      KVRELAY_ASSIGN_OR_RETURN(StateFileWriter writer, StateFileWriter::Create(path_, manifest));
      writer_.emplace(std::move(writer));
    }
    if (!message.has_chunk()) return absl::OkStatus();
    if (!writer_) return NoManifest();
    const v1::KvChunk& chunk = message.chunk();
    KVRELAY_RETURN_IF_ERROR(VerifyChunk(chunk, geometry_));
    return writer_->Write(chunk.layer(), chunk.first_position(), chunk.num_tokens(),
                          chunk.payload());
  }

  absl::Status Commit() { return writer_ ? writer_->Commit() : NoManifest(); }

 private:
  static absl::Status NoManifest() { return absl::DataLossError("the worker sent no manifest"); }

  const std::filesystem::path path_;
  KvGeometry geometry_;
  std::optional<StateFileWriter> writer_;
};

// Rewrites the manifest's page table for `format`. The chunks need no change, since those of a
// single sequence are addressed by token.
void Repaginate(const PrefillFormat& format, int num_tokens, v1::KvManifest& manifest) {
  if (format.dense) manifest.set_format("dense");
  if (format.page_size > 0) manifest.set_page_size(format.page_size);
  if (format.dense || manifest.page_size() < 1) manifest.set_page_size(num_tokens);
  manifest.set_next_free_page(CeilDiv(num_tokens, manifest.page_size()));
  manifest.clear_page_indices_per_request();
  v1::PageTable& table = *manifest.add_page_indices_per_request();
  for (int page = 0; page < manifest.next_free_page(); ++page) table.add_pages(page);
}

// Sends all of the file's KV. An error is the file's. If a write fails, this returns OK, and the
// call's status says why.
absl::Status SendChunks(const StateFile& file,
                        grpc::ClientWriter<v1::ImportSessionsRequest>& writer) {
  const KvGeometry& geometry = file.manifest().geometry;
  const Coverage coverage(file.manifest());
  v1::ImportSessionsRequest message;
  v1::KvChunk& chunk = *message.mutable_chunk();
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    const LayerShape shape = geometry.ShapeOf(layer);
    const int chunk_slots = SlotsPerChunk(shape, geometry.dtype);
    for (const auto [begin, end] : coverage.used(layer)) {
      for (int first = begin; first < end; first += chunk_slots) {
        const SlotRange slots = {first, std::min(end, first + chunk_slots)};
        KVRELAY_RETURN_IF_ERROR(file.Read(layer, slots, *chunk.mutable_payload()));
        SealChunk(layer, slots, ChunkHeads(shape), chunk.payload(), chunk);
        if (!writer.Write(message)) return absl::OkStatus();
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::CreateSessionResponse> Client::CreateSession(
    const v1::CreateSessionRequest& request) const {
  return connection_->Call(&SessionStub::CreateSession, request);
}

absl::StatusOr<v1::GetSessionResponse> Client::GetSession(
    const v1::GetSessionRequest& request) const {
  return connection_->Call(&SessionStub::GetSession, request);
}

absl::StatusOr<v1::ListSessionsResponse> Client::ListSessions(
    const v1::ListSessionsRequest& request) const {
  return connection_->Call(&SessionStub::ListSessions, request);
}

absl::StatusOr<v1::AppendToSessionResponse> Client::AppendToSession(
    const v1::AppendToSessionRequest& request) const {
  return connection_->Call(&SessionStub::AppendToSession, request);
}

absl::StatusOr<v1::ForkSessionResponse> Client::ForkSession(
    const v1::ForkSessionRequest& request) const {
  return connection_->Call(&SessionStub::ForkSession, request);
}

absl::StatusOr<v1::EditSessionResponse> Client::EditSession(
    const v1::EditSessionRequest& request) const {
  return connection_->Call(&SessionStub::EditSession, request);
}

absl::StatusOr<v1::DeleteSessionResponse> Client::DeleteSession(
    const v1::DeleteSessionRequest& request) const {
  v1::DeleteSessionResponse response;
  KVRELAY_RETURN_IF_ERROR(connection_->CallWithRetries([&](Attempt& attempt) {
    const grpc::Status status =
        SessionStub(attempt.channel).DeleteSession(&attempt.context, request, &response);
    // An earlier try may have deleted it.
    return attempt.is_retry && status.error_code() == grpc::NOT_FOUND ? grpc::Status::OK : status;
  }));
  return response;
}

absl::Status Client::ExportSessions(const v1::ExportSessionsRequest& request,
                                    const std::filesystem::path& file) const {
  FileSink sink(file);
  KVRELAY_RETURN_IF_ERROR(connection_->CallWithRetries(
      [&](Attempt& attempt) {
        SessionStub stub(attempt.channel);
        return attempt.ReadAll<v1::ExportSessionsResponse>(
            *stub.ExportSessions(&attempt.context, request),
            [&](const auto& message) { return sink.Take(message); });
      },
      Traffic::kFiles));
  return sink.Commit();
}

absl::StatusOr<v1::ImportSessionsResponse> Client::ImportSessions(
    const std::filesystem::path& file, const v1::ImportOpen& open) const {
  KVRELAY_ASSIGN_OR_RETURN(const StateFile state, StateFile::Open(file));
  v1::ImportSessionsRequest message;
  *message.mutable_open() = open;
  *message.mutable_open()->mutable_manifest() = ToProto(state.manifest());

  v1::ImportSessionsResponse response;
  const absl::Status status = connection_->CallWithRetries(
      [&](Attempt& attempt) {
        SessionStub stub(attempt.channel);
        const auto writer = stub.ImportSessions(&attempt.context, &response);
        if (writer->Write(message)) attempt.abandoned = SendChunks(state, *writer);
        if (!attempt.abandoned.ok()) attempt.context.TryCancel();
        writer->WritesDone();
        return writer->Finish();
      },
      Traffic::kFiles);
  KVRELAY_RETURN_IF_ERROR(Annotate(status, file.string()));
  return response;
}

absl::Status Client::SavePrefill(std::span<const int32_t> tokens, const PrefillFormat& format,
                                 const std::filesystem::path& file) const {
  if (tokens.empty()) return InvalidArgument("the prompt is empty; it needs at least one token");
  if (format.page_size < 0 || (format.dense && format.page_size > 0)) {
    return InvalidArgument("a page size must be positive, and the dense format has none");
  }
  v1::PrefillRequest request;
  v1::PrefillOpen& open = *request.mutable_open();
  open.set_protocol_version(1);
  open.mutable_tokens()->Add(tokens.begin(), tokens.end());
  open.set_dtype(format.dtype);

  FileSink sink(file);
  const absl::Status status = connection_->CallWithRetries([&](Attempt& attempt) {
    v1::PrefillService::Stub stub(attempt.channel);
    const auto stream = stub.Prefill(&attempt.context);
    stream->Write(request);
    return attempt.ReadAll<v1::PrefillResponse>(*stream, [&](v1::PrefillResponse& message) {
      if (message.has_manifest())
        Repaginate(format, std::ssize(tokens), *message.mutable_manifest());
      return sink.Take(message);
    });
  });
  if (absl::IsUnimplemented(status)) return Unimplemented(target(), " is not a prefill worker");
  return status.ok() ? sink.Commit() : status;
}

}  // namespace kvrelay
