#include "decode_service/http/sessions/state_files.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <utility>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/format/kv_block.h"
#include "common/format/state_file.h"
#include "decode_service/http/sessions/proto_json.h"
#include "decode_service/serving/serving.h"

namespace kvrelay::http::sessions {
namespace {

// The limit for one tenant's waiting files. All tenants together may have twice as much. The
// temporary folder may well be memory.
constexpr int64_t kMaxStagedBytes = int64_t{1} << 30;
// A download holds some of that room, so its reader must keep up this rate, as over gRPC.
constexpr double kMinDownloadBytesPerSecond = 64 << 10;

// Room for one file, in a folder that only this user can read. Both go with the object.
class StagedFile {
 public:
  StagedFile(std::shared_ptr<StagedBytes> staged, Tenant tenant)
      : staged_(std::move(staged)), tenant_(tenant) {}
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  ~StagedFile() {
    Unlink();
    Count(-size_bytes_);
  }

  absl::Status Reserve(int64_t size_bytes) {
    if (size_bytes > kMaxStagedBytes) {
      return InvalidArgument("this export has ", FormatBytes(size_bytes),
                             ", and HTTP takes at most ", FormatBytes(kMaxStagedBytes),
                             "; use `kvrelay session export` or gRPC");
    }
    size_bytes_ = size_bytes;
    if (!Count(size_bytes)) {
      return Overloaded("other exports and imports over HTTP have taken the room for this one");
    }
    std::error_code error;
    std::string name = std::filesystem::temp_directory_path(error) / "kvrelay-XXXXXX";
    if (error) return WriteFailure("$TMPDIR", error.value());
    if (!mkdtemp(name.data())) return WriteFailure(name, errno);
    folder_ = name;
    return absl::OkStatus();
  }

  std::filesystem::path path() const { return folder_ / "state.safetensors"; }

  // The file stays readable where it is open, and then not even a crash leaves it behind.
  void Unlink() {
    std::error_code ignored;
    if (!folder_.empty()) std::filesystem::remove_all(std::exchange(folder_, {}), ignored);
  }

 private:
  // Returns whether the limits still hold.
  bool Count(int64_t size_bytes) {
    const std::lock_guard lock(staged_->mutex);
    const int64_t own = staged_->by_tenant[tenant_] += size_bytes;
    staged_->total += size_bytes;
    return own <= kMaxStagedBytes && staged_->total <= 2 * kMaxStagedBytes;
  }

  const std::shared_ptr<StagedBytes> staged_;
  const Tenant tenant_;
  int64_t size_bytes_ = 0;
  std::filesystem::path folder_;
};

// Sends a file as fast as the client reads it. After the first slice, it runs on the server's
// thread.
struct Download : std::enable_shared_from_this<Download> {
  Download(ApiRequest asked, std::shared_ptr<StagedBytes> staged_bytes)
      : request(std::move(asked)), staged(std::move(staged_bytes), request.caller.tenant) {}

  void SendMore() {
    constexpr size_t kSliceBytes = 256 << 10;
    HttpExchange& exchange = *request.exchange;
    std::string slice(kSliceBytes, '\0');
    slice.resize(file.read(slice.data(), std::ssize(slice)).gcount());
    if (file.bad() || exchange.hung_up().stop_requested()) return exchange.Abort();
    if (slice.empty()) return exchange.End();
    if (Clock::now() > deadline) return exchange.Abort();
    deadline += FromSeconds(slice.size() / kMinDownloadBytesPerSecond);
    exchange.Write(std::move(slice));
    exchange.WhenSent([self = shared_from_this()] { self->SendMore(); });
  }

  ApiRequest request;
  StagedFile staged;
  std::ifstream file;
  TimePoint deadline;  // For the slices that have been written so far.
};

int64_t FileBytesOf(const StateManifest& manifest) {
  int64_t size_bytes = KvBytesOf(manifest);
  for (const StateSequence& sequence : manifest.sequences) {
    size_bytes += std::ssize(BytesOf(sequence.tokens)) + std::ssize(sequence.chat_json);
  }
  return size_bytes;
}

absl::Status CopyBlocks(const StateFile& file, SessionImport& import) {
  const KvGeometry& geometry = file.manifest().geometry;
  const Coverage coverage(file.manifest());
  std::string block;
  for (int layer = 0; layer < geometry.num_layers; ++layer) {
    const int num_slots = SlotsPerChunk(geometry.ShapeOf(layer), geometry.dtype);
    for (const auto [begin, end] : coverage.used(layer)) {
      for (int first = begin; first < end; first += num_slots) {
        const SlotRange slots = {first, std::min(end, first + num_slots)};
        KVRELAY_RETURN_IF_ERROR(file.Read(layer, slots, block));
        KVRELAY_RETURN_IF_ERROR(import.Write(layer, first, slots.size(), block));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status StateFiles::Export(const ApiRequest& request, Fields& body) const {
  v1::ExportSessionsRequest proto;
  KVRELAY_RETURN_IF_ERROR(ReadMessage(request, body, proto));
  KVRELAY_ASSIGN_OR_RETURN(const ExportFormat format, ExportFormatOf(proto));
  const auto download = std::make_shared<Download>(request, staged_bytes_);
  StagedFile& staged = download->staged;
  std::optional<StateFileWriter> writer;
  const auto create = [&](const StateManifest& manifest) -> absl::Status {
    KVRELAY_RETURN_IF_ERROR(staged.Reserve(FileBytesOf(manifest)));
    KVRELAY_ASSIGN_OR_RETURN(StateFileWriter file,
                             StateFileWriter::Create(staged.path(), manifest));
    writer.emplace(std::move(file));
    return absl::OkStatus();
  };
  const auto write = [&](int layer, SlotRange slots, std::string& block) {
    return writer->Write(layer, slots.begin, slots.size(), block);
  };
  KVRELAY_RETURN_IF_ERROR(context_.serving.sessions().Export(
      request.caller, {proto.session_ids().begin(), proto.session_ids().end()}, format, create,
      write, request.exchange->hung_up()));
  KVRELAY_RETURN_IF_ERROR(writer->Commit());

  download->file.open(staged.path(), std::ios::binary);
  if (!download->file) return WriteFailure(staged.path(), errno);
  staged.Unlink();
  download->deadline = Clock::now() + context_.stall_timeout;
  request.exchange->Begin({.content_type = "application/octet-stream"});
  download->SendMore();
  return absl::OkStatus();
}

absl::Status StateFiles::Import(const ApiRequest& request, Fields& body) const {
  v1::ImportOpen open;
  KVRELAY_RETURN_IF_ERROR(ReadMessage(request, body, open));
  const std::string& bytes = request.exchange->request().body;
  StagedFile staged(staged_bytes_, request.caller.tenant);
  KVRELAY_RETURN_IF_ERROR(staged.Reserve(std::ssize(bytes)));
  if (std::ofstream out(staged.path(), std::ios::binary); !(out << bytes).flush()) {
    return WriteFailure(staged.path(), errno);
  }
  const absl::StatusOr<StateFile> file = StateFile::Open(staged.path());
  if (!file.ok()) {
    return InvalidArgument(
        absl::StrReplaceAll(file.status().message(), {{staged.path().string(), "the body"}}));
  }
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<SessionPtr> imported,
                           context_.serving.sessions().Import(
                               request.caller, file->manifest(), ImportTargetOf(open),
                               [&](SessionImport& import) { return CopyBlocks(*file, import); },
                               request.exchange->hung_up()));
  return ReplyMessage(request, calls_.DescribeImport(imported));
}

}  // namespace kvrelay::http::sessions
