#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace kvrelay::hub {

// One repository's part of the cache, laid out as huggingface_hub lays it out:
//
//   models--org--name/blobs/<etag>                the contents
//                     refs/<revision>             a commit
//                     snapshots/<commit>/<name>   a relative link to a blob
//                     .no_exist/<commit>/<name>   empty: the commit has no such file
//                     .kvrelay/<commit>/<name>    what the hub told us: a size, or "absent"
//   .locks/models--org--name/<etag>.lock
//
// Only kvrelay uses .kvrelay. It lets a start check the snapshot without asking the hub again.
//
// Callers check the names they pass (model_id.h). Thread-safe.
class RepoCache {
 public:
  RepoCache(const std::filesystem::path& cache_dir, const std::string& repo);

  std::filesystem::path Snapshot(const std::string& commit) const;
  std::filesystem::path Blob(const std::string& etag) const;
  std::filesystem::path Lock(const std::string& etag) const;

  // Creates the folders that a download into this snapshot needs.
  absl::Status Prepare(const std::string& commit) const;

  // Returns the commit that `revision` named when it was last fetched.
  std::optional<std::string> ReadRef(const std::string& revision) const;
  absl::Status WriteRef(const std::string& revision, const std::string& commit) const;

  bool Has(const std::string& commit, const std::string& name) const;
  // Makes the snapshot's file a link to a blob, replacing whatever was there.
  absl::Status Link(const std::string& commit, const std::string& name,
                    const std::string& etag) const;

  // Returns the file's present size, or nullopt if the snapshot lacks it.
  std::optional<int64_t> SizeOf(const std::string& commit, const std::string& name) const;

  // Notes of a file's size or absence. They only save requests on the next start, so a failure to
  // write one is ignored.
  std::optional<int64_t> NotedSize(const std::string& commit, const std::string& name) const;
  void NoteSize(const std::string& commit, const std::string& name, int64_t size_bytes) const;
  bool IsKnownAbsent(const std::string& commit, const std::string& name) const;
  void NoteAbsent(const std::string& commit, const std::string& name) const;

  // Returns how many bytes of a blob are on disk, in anyone's unfinished downloads.
  int64_t BytesOnDisk(const std::string& etag) const;

 private:
  std::filesystem::path Note(const std::string& commit, const std::string& name) const;
  std::filesystem::path AbsenceMark(const std::string& commit, const std::string& name) const;

  std::filesystem::path root_;
  std::filesystem::path locks_;
};

}  // namespace kvrelay::hub
