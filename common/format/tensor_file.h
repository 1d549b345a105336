// Safetensors files that carry an XXH3 checksum of each tensor, and one of their metadata.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/format/safetensors.h"

namespace kvrelay {

using Metadata = std::map<std::string, std::string>;

struct TensorSpec {
  std::string name;
  std::string dtype;  // as the format spells it
  Shape shape;
};

template <typename T>
std::string_view BytesOf(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// Who may read a new file.
enum class FileAccess {
  kUsual,      // as the umask says, or as for the file that it replaces
  kOwnerOnly,  // mode 0600
};

// Writes a file piece by piece, in any order. It appears whole and durable at Commit(), or not at
// all. Errors name the path. Not thread-safe.
class TensorFileWriter {
 public:
  // A file that is being written is named "<path>.<random><kPartialSuffix>".
  static constexpr char kPartialSuffix[] = ".partial";

  static absl::StatusOr<std::unique_ptr<TensorFileWriter>> Create(
      std::filesystem::path path, std::vector<TensorSpec> tensors, Metadata metadata,
      FileAccess access = FileAccess::kUsual);
  ~TensorFileWriter();

  // What is never written is zero.
  absl::Status Write(const std::string& tensor, int64_t offset, std::string_view bytes);
  absl::Status Commit();
  // Whether the file has its name. A Commit() that could not sync the folder fails with this true:
  // the file is whole, but a crash of the machine may still undo the rename.
  bool is_in_place() const { return fd_ < 0; }

 private:
  struct Entry {
    TensorSpec spec;
    int64_t offset = 0;
    int64_t size_bytes = 0;
    uint64_t checksum = 0;
  };

  TensorFileWriter() = default;
  std::string Header() const;
  absl::Status WriteAt(int64_t offset, std::string_view bytes);
  absl::Status Hash(Entry& entry) const;
  absl::Status Failure() const;

  std::filesystem::path path_;
  std::filesystem::path partial_;
  std::map<std::string, Entry> entries_;
  Metadata metadata_;
  int64_t data_offset_ = 0;
  int fd_ = -1;
};

// The status for `cause`, an errno, in writing `path`. It is RESOURCE_EXHAUSTED for a full disk.
absl::Status WriteFailure(const std::filesystem::path& path, int cause);

// Makes the names in a folder durable. It succeeds on a file system that has no way to do so.
absl::Status SyncFolder(const std::filesystem::path& folder);

// A file that has been read once and, if it has checksums, verified. Whatever happens to the
// file later, a read gives the bytes that were checked or fails. It holds no descriptor and no
// mapping, so a worker may have any number of them. Immutable and thread-safe.
class TensorFile {
 public:
  struct Entry {
    std::string dtype;  // as the format spells it
    Shape shape;
    std::optional<DType> float_type;
    int64_t offset = 0;  // in the file
    int64_t size_bytes = 0;
    std::vector<uint64_t> piece_hashes;  // as they were when the file was opened
  };

  // Errors name the path.
  static absl::StatusOr<TensorFile> Open(const std::filesystem::path& path);

  bool has_checksums() const { return has_checksums_; }
  const std::map<std::string, Entry>& tensors() const { return tensors_; }
  // Null if it is not there.
  const Entry* FindTensor(const std::string& name) const;
  const std::string* FindMetadata(const std::string& key) const;

  // Appends bytes that lie within `tensor` to `out`. DATA_LOSS if they have changed or gone.
  absl::Status Read(const Entry& tensor, int64_t offset, int64_t size_bytes,
                    std::string& out) const;
  // The elements of an I32 or I64 tensor, or none if it is not there.
  absl::StatusOr<std::vector<int>> ReadInts(const std::string& name) const;

 private:
  explicit TensorFile(std::filesystem::path path) : path_(std::move(path)) {}
  absl::Status ReadHeader(int fd, int64_t file_bytes);
  absl::Status Verify(int fd);

  std::filesystem::path path_;
  std::map<std::string, Entry> tensors_;
  Metadata metadata_;
  bool has_checksums_ = false;
};

}  // namespace kvrelay
