#include "common/base/file.h"

#include <cerrno>
#include <cstdio>
#include <memory>

#include "common/base/status.h"
#include "common/base/utf8.h"

namespace kvrelay {
namespace {

absl::Status CannotRead(const char* name) {
  const int cause = errno;
  return absl::ErrnoToStatus(cause, Cat("cannot read ", name));
}

absl::StatusOr<std::string> ReadAll(FILE* file, const char* name) {
  std::string contents;
  char block[1 << 16];
  while (const size_t size = std::fread(block, 1, sizeof block, file)) contents.append(block, size);
  if (std::ferror(file)) return CannotRead(name);
  return contents;
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) return CannotRead(path.c_str());
  return ReadAll(file.get(), path.c_str());
}

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path) {
  KVRELAY_ASSIGN_OR_RETURN(std::string bytes, ReadFile(path));
  absl::StatusOr<std::string> text = DecodeText(std::move(bytes));
  if (!text.ok()) return Annotate(text.status(), path.string());
  return text;
}

absl::StatusOr<std::string> ReadUserText(const std::string& path) {
  const bool is_stdin = path == "-";
  KVRELAY_ASSIGN_OR_RETURN(std::string bytes,
                           is_stdin ? ReadAll(stdin, "standard input") : ReadFile(path));
  absl::StatusOr<std::string> text = DecodeText(std::move(bytes));
  const absl::Status status = text.ok() ? CheckUtf8(*text) : text.status();
  KVRELAY_RETURN_IF_ERROR(Annotate(status, is_stdin ? "standard input" : path));
  return text;
}

bool IsPresent(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::symlink_status(path, error).type() !=
         std::filesystem::file_type::not_found;
}

}  // namespace kvrelay
