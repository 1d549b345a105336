#include "decode_service/sessions/spool.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "decode_service/sessions/state_dir.h"

namespace kvrelay {

Spool::~Spool() {
  if (fd_ >= 0) close(fd_);
  if (!space_.dir) space_.memory_bytes -= size_bytes_;
}

absl::Status Spool::Add(int layer, SlotRange slots, std::string_view bytes) {
  const int64_t offset = space_.dir ? size_bytes_ : std::ssize(copies_);
  KVRELAY_RETURN_IF_ERROR(space_.dir ? space_.dir->write_errors().Note(AppendToFile(bytes))
                                     : KeepInMemory(bytes));
  blocks_.push_back({layer, slots, offset, std::ssize(bytes)});
  size_bytes_ += std::ssize(bytes);
  return absl::OkStatus();
}

absl::Status Spool::KeepInMemory(std::string_view bytes) {
  if ((space_.memory_bytes += std::ssize(bytes)) > space_.max_memory_bytes) {
    space_.memory_bytes -= std::ssize(bytes);
    return Error(absl::StatusCode::kResourceExhausted,
                 "the imports and exports that are under way would hold more than ",
                 FormatBytes(space_.max_memory_bytes),
                 " of KV; try again, raise --session-memory, or give the worker a --state-dir");
  }
  copies_.emplace_back(bytes);
  return absl::OkStatus();
}

absl::Status Spool::AppendToFile(std::string_view bytes) {
  const std::filesystem::path& folder = space_.dir->folder().path();
  if (fd_ < 0) {
    // If the worker dies before the unlink, the next start removes any file with this suffix.
    const std::filesystem::path path =
        folder / Cat(RandomId(), kKvSuffix, TensorFileWriter::kPartialSuffix);
    fd_ = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd_ < 0) return WriteFailure(folder, errno);
    unlink(path.c_str());
  }
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t size = pwrite(fd_, &bytes[done], bytes.size() - done, size_bytes_ + done);
    if (size < 0 && errno != EINTR) return WriteFailure(folder, errno);
    if (size > 0) done += size;
  }
  return absl::OkStatus();
}

absl::Status Spool::Read(const Block& block, std::string& bytes) const {
  if (!space_.dir) {
    bytes = copies_[block.offset];
    return absl::OkStatus();
  }
  bytes.resize(block.size_bytes);
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t size = pread(fd_, &bytes[done], bytes.size() - done, block.offset + done);
    if (size < 0 && errno == EINTR) continue;
    if (size <= 0) {
      const std::string cause = std::generic_category().message(size < 0 ? errno : EIO);
      return space_.dir->read_errors().Note(
          Error(absl::StatusCode::kDataLoss, "cannot read a temporary file back from ",
                space_.dir->folder().path().string(), ": ", cause));
    }
    done += size;
  }
  return absl::OkStatus();
}

}  // namespace kvrelay
