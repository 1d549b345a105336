#include "common/hub/cache.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>

#include <cerrno>
#include <fstream>

#include "common/base/file.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/hub/model_id.h"

namespace kvrelay::hub {
namespace {

namespace fs = std::filesystem;

constexpr char kAbsent[] = "absent";

absl::Status WriteFailure(const fs::path& path, int cause) {
  if (cause == 0) return absl::OkStatus();
  const absl::Status status = absl::ErrnoToStatus(cause, Cat("cannot write ", path.string()));
  return Error(status.code(), status.message(), "; HF_HUB_CACHE chooses another cache folder");
}

absl::Status CreateFolder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  return WriteFailure(path, error.value());
}

fs::path TemporaryPathFor(const fs::path& path) {
  return Cat(path.string(), ".", RandomId(), ".tmp");
}

// Replaces a file atomically: readers see the old contents or the new.
absl::Status ReplaceFile(const fs::path& path, const std::string& contents) {
  KVRELAY_RETURN_IF_ERROR(CreateFolder(path.parent_path()));
  const fs::path temporary = TemporaryPathFor(path);
  std::ofstream file(temporary);
  file << contents;
  file.close();
  if (file && std::rename(temporary.c_str(), path.c_str()) == 0) return absl::OkStatus();
  const int cause = errno != 0 ? errno : EIO;
  std::remove(temporary.c_str());
  return WriteFailure(path, cause);
}

bool IsFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

}  // namespace

RepoCache::RepoCache(const fs::path& cache_dir, const std::string& repo)
    : root_(cache_dir / Cat("models--", absl::StrReplaceAll(repo, {{"/", "--"}}))),
      locks_(cache_dir / ".locks" / root_.filename()) {}

fs::path RepoCache::Snapshot(const std::string& commit) const {
  return root_ / "snapshots" / commit;
}

fs::path RepoCache::Blob(const std::string& etag) const { return root_ / "blobs" / etag; }

fs::path RepoCache::Lock(const std::string& etag) const { return locks_ / (etag + ".lock"); }

absl::Status RepoCache::Prepare(const std::string& commit) const {
  for (const fs::path& folder : {root_ / "blobs", Snapshot(commit), locks_}) {
    KVRELAY_RETURN_IF_ERROR(CreateFolder(folder));
  }
  return absl::OkStatus();
}

std::optional<std::string> RepoCache::ReadRef(const std::string& revision) const {
  if (IsCommit(revision)) return revision;
  std::string commit = ReadFile(root_ / "refs" / revision).value_or("");
  absl::StripAsciiWhitespace(&commit);
  return IsCommit(commit) ? std::optional(commit) : std::nullopt;
}

absl::Status RepoCache::WriteRef(const std::string& revision, const std::string& commit) const {
  if (ReadRef(revision) == commit) return absl::OkStatus();
  return ReplaceFile(root_ / "refs" / revision, commit);
}

bool RepoCache::Has(const std::string& commit, const std::string& name) const {
  return IsFile(Snapshot(commit) / name);
}

absl::Status RepoCache::Link(const std::string& commit, const std::string& name,
                             const std::string& etag) const {
  const fs::path link = Snapshot(commit) / name, temporary = TemporaryPathFor(link);
  KVRELAY_RETURN_IF_ERROR(CreateFolder(link.parent_path()));
  std::error_code error;
  fs::create_symlink(Blob(etag).lexically_relative(link.parent_path()), temporary, error);
  if (!error) fs::rename(temporary, link, error);
  if (error) std::remove(temporary.c_str());
  return WriteFailure(link, error.value());
}

std::optional<int64_t> RepoCache::SizeOf(const std::string& commit, const std::string& name) const {
  std::error_code error;
  const auto size_bytes = static_cast<int64_t>(fs::file_size(Snapshot(commit) / name, error));
  return error ? std::nullopt : std::optional(size_bytes);
}

std::optional<int64_t> RepoCache::NotedSize(const std::string& commit,
                                            const std::string& name) const {
  int64_t size_bytes = 0;
  const bool is_noted = absl::SimpleAtoi(ReadFile(Note(commit, name)).value_or(""), &size_bytes);
  return is_noted ? std::optional(size_bytes) : std::nullopt;
}

void RepoCache::NoteSize(const std::string& commit, const std::string& name,
                         int64_t size_bytes) const {
  ReplaceFile(Note(commit, name), Cat(size_bytes)).IgnoreError();
  // A wrong mark would go on hiding the file from huggingface_hub.
  std::remove(AbsenceMark(commit, name).c_str());
}

// huggingface_hub's mark alone is not trusted, because any program may have made it, after any 404.
bool RepoCache::IsKnownAbsent(const std::string& commit, const std::string& name) const {
  return IsFile(AbsenceMark(commit, name)) && ReadFile(Note(commit, name)).value_or("") == kAbsent;
}

void RepoCache::NoteAbsent(const std::string& commit, const std::string& name) const {
  ReplaceFile(AbsenceMark(commit, name), "").IgnoreError();
  ReplaceFile(Note(commit, name), kAbsent).IgnoreError();
}

fs::path RepoCache::Note(const std::string& commit, const std::string& name) const {
  return root_ / ".kvrelay" / commit / name;
}

fs::path RepoCache::AbsenceMark(const std::string& commit, const std::string& name) const {
  return root_ / ".no_exist" / commit / name;
}

int64_t RepoCache::BytesOnDisk(const std::string& etag) const {
  int64_t total_bytes = 0;
  std::error_code error;
  for (fs::directory_iterator entry(root_ / "blobs", error); entry != fs::directory_iterator();
       entry.increment(error)) {
    if (!entry->path().filename().string().starts_with(etag)) continue;
    const auto size_bytes = static_cast<int64_t>(entry->file_size(error));
    if (!error) total_bytes += size_bytes;
  }
  return total_bytes;
}

}  // namespace kvrelay::hub
