#include "common/hub/file_fetcher.h"

#include <absl/strings/str_join.h>

#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/hub/download.h"

namespace kvrelay::hub {

FileFetcher::FileFetcher(RemoteRepo& remote, const RepoCache& cache, std::string commit,
                         const HubOptions& options)
    : remote_(remote), cache_(cache), commit_(std::move(commit)), options_(options) {}

absl::StatusOr<bool> FileFetcher::Fetch(const std::string& name) {
  const std::optional<int64_t> size_bytes = cache_.SizeOf(commit_, name);
  if (size_bytes && size_bytes == cache_.NotedSize(commit_, name)) return true;
  if (cache_.IsKnownAbsent(commit_, name)) return size_bytes.has_value();
  KVRELAY_ASSIGN_OR_RETURN(Lookup lookup, remote_.Find(commit_, name));
  if (lookup.file) {
    if (!lookup.file->size_bytes) lookup.file->size_bytes = cache_.NotedSize(commit_, name);
    const absl::Status status = Download(remote_, *lookup.file, cache_, commit_, options_);
    // The size is noted after a failure too, so that a later start rejects a cached file of
    // another size.
    const std::optional<int64_t> right_size =
        status.ok() ? cache_.SizeOf(commit_, name) : lookup.file->size_bytes;
    if (right_size) cache_.NoteSize(commit_, name, *right_size);
    KVRELAY_RETURN_IF_ERROR(status);
    return true;
  }
  // The loader will use a file that is in the snapshot, whatever the server says of it.
  if (size_bytes) return true;
  (lookup.is_surely_absent ? absent_ : unanswered_).push_back(name);
  return false;
}

void FileFetcher::Finish() {
  for (const std::string& name : absent_) cache_.NoteAbsent(commit_, name);
  if (unanswered_.empty()) return;
  LogWarning("going without ", absl::StrJoin(unanswered_, ", "), ", for which ", options_.endpoint,
             " gave a 404 with no reason; the next start will ask again");
}

absl::Status CheckPresent(const RepoCache& cache, const std::string& commit,
                          const std::string& name) {
  if (cache.Has(commit, name)) return absl::OkStatus();
  return absl::NotFoundError(Cat("the cache lacks its ", name));
}

absl::Status CheckSize(const RepoCache& cache, const std::string& commit, const std::string& name) {
  const std::optional<int64_t> noted = cache.NotedSize(commit, name);
  const std::optional<int64_t> actual = cache.SizeOf(commit, name);
  if (!noted || !actual || noted == actual) return absl::OkStatus();
  return Error(absl::StatusCode::kNotFound, "the cached ", name, " has ", *actual,
               " bytes and not ", *noted);
}

}  // namespace kvrelay::hub
