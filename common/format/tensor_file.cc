#include "common/format/tensor_file.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_format.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <span>
#include <system_error>
#include <utility>

#include "common/base/json.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/units.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

constexpr char kChecksumsKey[] = "checksums";
constexpr char kMetadataName[] = "__metadata__";
constexpr int64_t kBufferBytes = 1 << 20;
// A reader keeps a hash of each piece of this size, and reads whole pieces.
constexpr int64_t kPieceBytes = 32 << 10;

class Hasher {
 public:
  Hasher() { XXH3_64bits_reset(state_.get()); }
  void Add(std::string_view bytes) { XXH3_64bits_update(state_.get(), bytes.data(), bytes.size()); }
  uint64_t digest() const { return XXH3_64bits_digest(state_.get()); }

 private:
  const std::unique_ptr<XXH3_state_t, XXH_errorcode (*)(XXH3_state_t*)> state_{XXH3_createState(),
                                                                               XXH3_freeState};
};

std::string Hex(uint64_t checksum) { return absl::StrFormat("%016x", checksum); }

uint64_t MetadataChecksum(const Metadata& metadata) {
  Hasher hasher;
  for (const auto& [key, value] : metadata) {
    if (key == kChecksumsKey) continue;
    for (const std::string* text : {&key, &value}) hasher.Add({text->c_str(), text->size() + 1});
  }
  return hasher.digest();
}

// Fills `bytes`. The error does not name the file.
absl::Status ReadAt(int fd, int64_t offset, std::span<char> bytes) {
  while (!bytes.empty()) {
    const ssize_t size = pread(fd, bytes.data(), bytes.size(), offset);
    if (size < 0 && errno == EINTR) continue;
    if (size < 0) return absl::DataLossError(std::generic_category().message(errno));
    if (size == 0) return absl::DataLossError("the file has been truncated");
    bytes = bytes.subspan(size);
    offset += size;
  }
  return absl::OkStatus();
}

absl::StatusOr<int> OpenToRead(const fs::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd >= 0) return fd;
  const int cause = errno;
  return absl::ErrnoToStatus(cause, Cat("cannot read ", path.string()));
}

}  // namespace

absl::StatusOr<std::unique_ptr<TensorFileWriter>> TensorFileWriter::Create(
    fs::path path, std::vector<TensorSpec> tensors, Metadata metadata, FileAccess access) {
  std::error_code error;
  if (fs::exists(path, error)) {
    if (!fs::is_regular_file(path, error)) {
      return InvalidArgument("cannot write ", path.string(), ": it is not a regular file");
    }
    // Renaming would replace a link, and leave the file behind it as it was.
    if (fs::is_symlink(path, error)) path = fs::canonical(path, error);
  }
  std::unique_ptr<TensorFileWriter> writer(new TensorFileWriter);
  writer->partial_ = Cat(path.string(), ".", RandomId(), kPartialSuffix);
  writer->path_ = std::move(path);
  writer->metadata_ = std::move(metadata);

  // Wider elements go first, so that every tensor is aligned.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const TensorSpec& spec) { return ElementSize(spec.dtype); });
  int64_t data_bytes = 0;
  for (const TensorSpec& spec : tensors) {
    int64_t size_bytes = ElementSize(spec.dtype);
    for (const int64_t extent : spec.shape) size_bytes *= extent;
    writer->entries_[spec.name] = {spec, data_bytes, size_bytes};
    data_bytes += size_bytes;
  }
  writer->data_offset_ = std::ssize(writer->Header());
  const bool is_private = access == FileAccess::kOwnerOnly;
  writer->fd_ = open(writer->partial_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC,
                     is_private ? 0600 : 0666);
  if (writer->fd_ < 0 || ftruncate(writer->fd_, writer->data_offset_ + data_bytes) != 0) {
    return writer->Failure();
  }
  // A private file stays private when it is replaced.
  const fs::file_status replaced = fs::status(writer->path_, error);
  if (!error && !is_private) fs::permissions(writer->partial_, replaced.permissions(), error);
  return writer;
}

TensorFileWriter::~TensorFileWriter() {
  if (fd_ < 0) return;
  close(fd_);
  unlink(partial_.c_str());
}

// The header's length does not depend on the checksums.
std::string TensorFileWriter::Header() const {
  Json header, checksums = {{kMetadataName, Hex(MetadataChecksum(metadata_))}};
  for (const auto& [name, entry] : entries_) {
    header[name] = {{"dtype", entry.spec.dtype},
                    {"shape", entry.spec.shape},
                    {"data_offsets", {entry.offset, entry.offset + entry.size_bytes}}};
    checksums[name] = Hex(entry.checksum);
  }
  header[kMetadataName] = metadata_;
  header[kMetadataName][kChecksumsKey] = checksums.dump();
  std::string text = header.dump();
  text.append(-text.size() % sizeof(uint64_t), ' ');
  return std::string(BytesOf(std::vector<uint64_t>{text.size()})) + text;
}

absl::Status TensorFileWriter::Write(const std::string& tensor, int64_t offset,
                                     std::string_view bytes) {
  return WriteAt(data_offset_ + entries_.at(tensor).offset + offset, bytes);
}

absl::Status TensorFileWriter::WriteAt(int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t size = pwrite(fd_, bytes.data(), bytes.size(), offset);
    if (size < 0 && errno == EINTR) continue;
    if (size < 0) return Failure();
    bytes.remove_prefix(size);
    offset += size;
  }
  return absl::OkStatus();
}

absl::Status TensorFileWriter::Hash(Entry& entry) const {
  Hasher hasher;
  std::string piece(std::min(kBufferBytes, entry.size_bytes), 0);
  for (int64_t done = 0; done < entry.size_bytes;) {
    const ssize_t size = pread(fd_, piece.data(), std::min(kBufferBytes, entry.size_bytes - done),
                               data_offset_ + entry.offset + done);
    if (size <= 0) return Failure();
    hasher.Add({piece.data(), static_cast<size_t>(size)});
    done += size;
  }
  entry.checksum = hasher.digest();
  return absl::OkStatus();
}

absl::Status TensorFileWriter::Commit() {
  for (auto& [name, entry] : entries_) KVRELAY_RETURN_IF_ERROR(Hash(entry));
  KVRELAY_RETURN_IF_ERROR(WriteAt(0, Header()));
  if (fsync(fd_) != 0 || rename(partial_.c_str(), path_.c_str()) != 0) return Failure();
  close(std::exchange(fd_, -1));
  return SyncFolder(path_.parent_path());
}

absl::Status TensorFileWriter::Failure() const {
  return WriteFailure(path_, errno != 0 ? errno : EIO);
}

absl::Status WriteFailure(const fs::path& path, int cause) {
  // Never NOT_FOUND, which a caller would take to mean that its session does not exist.
  return Error(cause == ENOSPC || cause == EDQUOT ? absl::StatusCode::kResourceExhausted
                                                  : absl::StatusCode::kFailedPrecondition,
               "cannot write ", path.string(), ": ", std::generic_category().message(cause));
}

absl::Status SyncFolder(const fs::path& folder) {
  const fs::path path = folder.empty() ? "." : folder;
  const int fd = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const int cause = fd >= 0 && fsync(fd) == 0 ? 0 : errno;
  if (fd >= 0) close(fd);
  // Some file systems cannot sync a folder, and nobody can sync one that is only writable.
  const bool is_impossible = fd >= 0 ? cause == EINVAL || cause == ENOTSUP : cause == EACCES;
  if (cause == 0 || is_impossible) return absl::OkStatus();
  return Annotate(WriteFailure(path, cause), "the folder's fsync failed");
}

absl::StatusOr<TensorFile> TensorFile::Open(const fs::path& path) {
  KVRELAY_ASSIGN_OR_RETURN(const int fd, OpenToRead(path));
  const absl::Cleanup closer = [fd] { close(fd); };
  struct stat status {};
  if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode))
    return InvalidArgument(path.string(), " is not a regular file");
  TensorFile file(path);
  KVRELAY_RETURN_IF_ERROR(Annotate(file.ReadHeader(fd, status.st_size), path.string()));
  KVRELAY_RETURN_IF_ERROR(Annotate(file.Verify(fd), path.string()));
  return file;
}

// ParseSafetensors() wants a view of the whole file, but reads only its header. It gets blank
// address space of the file's size with the header copied in, because touching a mapping of the
// file itself would kill the process if someone truncated the file.
absl::Status TensorFile::ReadHeader(int fd, int64_t file_bytes) {
  constexpr int64_t kLeastBytes = 64;  // enough to recognise a file of another kind
  uint64_t header_bytes = 0;
  if (file_bytes >= int64_t{sizeof header_bytes}) {
    KVRELAY_RETURN_IF_ERROR(
        ReadAt(fd, 0, {reinterpret_cast<char*>(&header_bytes), sizeof header_bytes}));
  }
  const size_t start_bytes = std::min<int64_t>(
      file_bytes, kLeastBytes + (header_bytes <= kMaxHeaderBytes ? header_bytes : 0));
  const size_t space_bytes = std::max<int64_t>(file_bytes, 1);
  void* const space = mmap(nullptr, space_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (space == MAP_FAILED) return absl::ResourceExhaustedError("no memory to read its header");
  const absl::Cleanup unmapper = [=] { munmap(space, space_bytes); };
  if (mprotect(space, start_bytes, PROT_READ | PROT_WRITE) != 0)
    return absl::ResourceExhaustedError("no memory to read its header");
  char* const start = static_cast<char*>(space);
  KVRELAY_RETURN_IF_ERROR(ReadAt(fd, 0, {start, start_bytes}));
  // If the file has changed between the two reads, the parser must still stay within the copy.
  if (start_bytes >= sizeof header_bytes) std::memcpy(start, &header_bytes, sizeof header_bytes);

  KVRELAY_ASSIGN_OR_RETURN(Safetensors contents,
                           ParseSafetensors({start, static_cast<size_t>(file_bytes)}));
  metadata_ = std::move(contents.metadata);
  for (const auto& [name, tensor] : contents.tensors) {
    tensors_[name] = {tensor.dtype, tensor.shape, tensor.FloatType(), tensor.bytes.data() - start,
                      std::ssize(tensor.bytes)};
  }
  return absl::OkStatus();
}

absl::Status TensorFile::Verify(int fd) {
  const std::string* text = FindMetadata(kChecksumsKey);
  has_checksums_ = text != nullptr;
  const Json checksums = text ? ParseJson(*text).value_or(Json()) : Json();
  const auto check = [&](const std::string& name, uint64_t checksum) {
    const Json* expected = FindMember(checksums, name);
    if (!has_checksums_ || (expected && *expected == Hex(checksum))) return absl::OkStatus();
    return Error(absl::StatusCode::kDataLoss, "the file is corrupt: ", name, " fails its checksum");
  };
  KVRELAY_RETURN_IF_ERROR(check(kMetadataName, MetadataChecksum(metadata_)));
  std::string buffer;
  for (auto& [name, tensor] : tensors_) {
    Hasher hasher;
    for (int64_t done = 0; done < tensor.size_bytes; done += kBufferBytes) {
      buffer.resize(std::min(kBufferBytes, tensor.size_bytes - done));
      KVRELAY_RETURN_IF_ERROR(ReadAt(fd, tensor.offset + done, buffer));
      hasher.Add(buffer);
      for (size_t first = 0; first < buffer.size(); first += kPieceBytes) {
        const std::string_view piece = std::string_view{buffer}.substr(first, kPieceBytes);
        tensor.piece_hashes.push_back(XXH3_64bits(piece.data(), piece.size()));
      }
    }
    KVRELAY_RETURN_IF_ERROR(check(name, hasher.digest()));
  }
  if (!has_checksums_ || checksums.size() == tensors_.size() + 1) return absl::OkStatus();
  return absl::DataLossError("the file is corrupt: it lacks a tensor that its checksums name");
}

absl::Status TensorFile::Read(const Entry& tensor, int64_t offset, int64_t size_bytes,
                              std::string& out) const {
  if (size_bytes == 0) return absl::OkStatus();
  const absl::StatusOr<int> fd = OpenToRead(path_);
  // A lack of descriptors or memory says nothing about the file.
  if (absl::IsResourceExhausted(fd.status())) return fd.status();
  if (!fd.ok()) return absl::DataLossError(fd.status().message());
  const absl::Cleanup closer = [&] { close(*fd); };

  const int64_t begin = offset - offset % kPieceBytes;
  const int64_t end =
      std::min(tensor.size_bytes, CeilDiv(offset + size_bytes, kPieceBytes) * kPieceBytes);
  std::string pieces(end - begin, 0);
  KVRELAY_RETURN_IF_ERROR(Annotate(ReadAt(*fd, tensor.offset + begin, pieces), path_.string()));
  for (int64_t first = begin; first < end; first += kPieceBytes) {
    const std::string_view piece = std::string_view{pieces}.substr(first - begin, kPieceBytes);
    if (XXH3_64bits(piece.data(), piece.size()) == tensor.piece_hashes[first / kPieceBytes])
      continue;
    return Error(absl::StatusCode::kDataLoss, path_.string(),
                 ": the file is corrupt: it has changed since its checksums were checked");
  }
  out.append(pieces, offset - begin, size_bytes);
  return absl::OkStatus();
}

const TensorFile::Entry* TensorFile::FindTensor(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

const std::string* TensorFile::FindMetadata(const std::string& key) const {
  const auto found = metadata_.find(key);
  return found == metadata_.end() ? nullptr : &found->second;
}

absl::StatusOr<std::vector<int>> TensorFile::ReadInts(const std::string& name) const {
  std::vector<int> values;
  const Entry* tensor = FindTensor(name);
  if (tensor == nullptr) return values;
  if (tensor->dtype != "I32" && tensor->dtype != "I64") {
    return InvalidArgument("tensor ", name, " must be I32 or I64, not ", tensor->dtype);
  }
  const size_t size = ElementSize(tensor->dtype);
  std::string bytes;
  KVRELAY_RETURN_IF_ERROR(Read(*tensor, 0, tensor->size_bytes, bytes));
  for (size_t offset = 0; offset < bytes.size(); offset += size) {
    int32_t narrow = 0;
    std::memcpy(&narrow, &bytes[offset], sizeof narrow);
    int64_t wide = narrow;
    if (size == sizeof wide) std::memcpy(&wide, &bytes[offset], sizeof wide);
    if (wide != narrow)
      return InvalidArgument("tensor ", name, " holds ", wide, ", which is too large");
    values.push_back(narrow);
  }
  return values;
}

}  // namespace kvrelay
