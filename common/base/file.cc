#include "common/base/file.h"

#include <cerrno>
#include <cstdio>
#include <memory>

#include "common/base/status.h"

namespace kvrelay {

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path) {
  const auto failure = [&] {
    const int cause = errno;
    return absl::ErrnoToStatus(cause, Cat("cannot read ", path.string()));
  };
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) return failure();
  std::string contents;
  char block[1 << 16];
  while (const size_t size = std::fread(block, 1, sizeof block, file.get())) {
    contents.append(block, size);
  }
  if (std::ferror(file.get())) return failure();
  return contents;
}

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  KVRELAY_ASSIGN_OR_RETURN(std::string text, ReadFile(path));
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

bool IsPresent(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::symlink_status(path, error).type() !=
         std::filesystem::file_type::not_found;
}

}  // namespace kvrelay
