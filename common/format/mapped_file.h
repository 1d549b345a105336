#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace kvrelay {

// A regular file, mapped read-only. Move-only; its contents keep their address when it moves.
//
// The contents follow whatever is written to the file, so a reader asks afterwards whether anything
// was. Reading a part that has been cut off, or that the disk cannot deliver, ends the process with
// status 1 and a message that names the file.
class MappedFile {
 public:
  // An error names the path and the cause.
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  MappedFile(MappedFile&&) noexcept;
  MappedFile& operator=(MappedFile&&) noexcept;
  ~MappedFile();

  const std::string& path() const;
  std::string_view contents() const;

  // Whether the file's size or time of writing differs from what it was at Open(). False once the
  // path leads to another file or to none, since deleting or replacing a file leaves its contents.
  bool WasWritten() const;

  // Whether anything about the file has changed since Open() or the last call, even if only its
  // owner or mode. Unlike WasWritten(), this also catches a writer that sets the times back.
  bool PollForChange();

  // Stops the pages read so far from counting as resident memory. The contents stay readable.
  void ReleasePages() const;

 private:
  struct Mapping;

  explicit MappedFile(std::unique_ptr<Mapping> mapping);

  std::unique_ptr<Mapping> mapping_;
};

// Returns DATA_LOSS, with the file's name, if any of a checkpoint's files WasWritten().
absl::Status CheckNotWritten(std::span<const MappedFile> files);

}  // namespace kvrelay
