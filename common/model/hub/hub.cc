#include "common/model/hub/hub.h"

#include <algorithm>
#include <set>

#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/model/hub/cache.h"
#include "common/model/hub/download.h"
#include "common/model/hub/model_id.h"
#include "common/model/hub/remote.h"

namespace kvrelay {
namespace hub {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;

constexpr const char* kRequiredFiles[] = {"config.json", "tokenizer.json"};
constexpr const char* kOptionalFiles[] = {"generation_config.json", "tokenizer_config.json",
                                          "special_tokens_map.json", "chat_template.jinja"};
constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

// How long a start waits for the hub when the cache would do.
constexpr std::chrono::milliseconds kWarmTimeout{5'000};

absl::StatusOr<std::set<std::string>> ReadShardNames(const fs::path& index_path) {
  KVRELAY_ASSIGN_OR_RETURN(const Json index, ReadJsonObject(index_path));
  const Json* weight_map = FindMember(index, "weight_map");
  if (weight_map == nullptr || !weight_map->is_object() || weight_map->empty()) {
    return InvalidArgument(kIndex, " has no weight_map");
  }
  std::set<std::string> names;
  for (const Json& shard : *weight_map) {
    const auto* name = shard.get_ptr<const std::string*>();
    if (name == nullptr || !IsPlainName(*name)) {
      return InvalidArgument(kIndex, " names the shard ",
                             name != nullptr ? *name : shard.type_name(),
                             ", which is not a plain file name");
    }
    names.insert(*name);
  }
  return names;
}

// Fails with the name of a file that the snapshot lacks and a model cannot do without.
absl::Status CheckComplete(const RepoCache& cache, const std::string& commit) {
  std::set<std::string> names = {kWeights};
  if (!cache.Has(commit, kWeights) && cache.Has(commit, kIndex)) {
    KVRELAY_ASSIGN_OR_RETURN(names, ReadShardNames(cache.Snapshot(commit) / kIndex));
  }
  names.insert(std::begin(kRequiredFiles), std::end(kRequiredFiles));
  for (const std::string& name : names) {
    if (!cache.Has(commit, name)) return absl::NotFoundError(Cat("the cache lacks its ", name));
  }
  return absl::OkStatus();
}

// Fills in one snapshot. Files that it has, or is known to lack, cost no request.
class SnapshotFetcher {
 public:
  SnapshotFetcher(const std::string& repo, const RepoCache& cache, std::string commit,
                  const HubOptions& options)
      : remote_(repo, options), cache_(cache), commit_(std::move(commit)), options_(options) {}

  // The weights come last, so that a snapshot which has them has its optional files too.
  absl::Status FetchAll() {
    for (const char* name : kRequiredFiles) KVRELAY_RETURN_IF_ERROR(Require(name));
    for (const char* name : kOptionalFiles) {
      if (cache_.IsKnownAbsent(commit_, name)) continue;
      KVRELAY_ASSIGN_OR_RETURN(const bool found, Fetch(name));
      if (!found) cache_.NoteAbsent(commit_, name);
    }
    return FetchWeights();
  }

 private:
  absl::Status FetchWeights() {
    if (cache_.Has(commit_, kWeights) || !cache_.Has(commit_, kIndex)) {
      KVRELAY_ASSIGN_OR_RETURN(const bool is_one_file, Fetch(kWeights));
      if (is_one_file) return absl::OkStatus();
    }
    KVRELAY_ASSIGN_OR_RETURN(const bool is_sharded, Fetch(kIndex));
    if (!is_sharded) {
      return Error(StatusCode::kNotFound, "it has no safetensors weights (", kWeights, " or ",
                   kIndex, "); choose a copy of the model that has them");
    }
    KVRELAY_ASSIGN_OR_RETURN(const auto shards, ReadShardNames(cache_.Snapshot(commit_) / kIndex));
    for (const std::string& name : shards) KVRELAY_RETURN_IF_ERROR(Require(name));
    return absl::OkStatus();
  }

  absl::Status Require(const std::string& name) {
    KVRELAY_ASSIGN_OR_RETURN(const bool found, Fetch(name));
    if (found) return absl::OkStatus();
    return Error(StatusCode::kNotFound, "it has no ", name,
                 "; choose a copy of the model in the format of transformers");
  }

  // False if the commit has no such file.
  absl::StatusOr<bool> Fetch(const std::string& name) {
    if (cache_.Has(commit_, name)) return true;
    KVRELAY_ASSIGN_OR_RETURN(const std::optional<RemoteFile> file, remote_.Find(commit_, name));
    if (!file) return false;
    KVRELAY_RETURN_IF_ERROR(Download(remote_, *file, cache_, commit_, options_));
    return true;
  }

  RemoteRepo remote_;
  const RepoCache& cache_;
  std::string commit_;
  const HubOptions& options_;
};

HubOptions Impatient(HubOptions options) {
  options.max_attempts = 1;
  options.connect_timeout = std::min(options.connect_timeout, kWarmTimeout);
  options.stall_timeout = std::min(options.stall_timeout, kWarmTimeout);
  return options;
}

absl::StatusOr<fs::path> FetchLatest(const ModelId& id, const RepoCache& cache, bool is_warm,
                                     const HubOptions& options) {
  std::string commit = id.revision;
  if (!(is_warm && IsCommit(commit))) {
    RemoteRepo remote(id.repo, is_warm ? Impatient(options) : options);
    KVRELAY_ASSIGN_OR_RETURN(commit, remote.ResolveRevision(id.revision));
  }
  if (IsCommit(id.revision) && commit != id.revision) {
    return Error(StatusCode::kNotFound, options.endpoint, " serves commit ", commit, " instead");
  }
  KVRELAY_RETURN_IF_ERROR(SnapshotFetcher(id.repo, cache, commit, options).FetchAll());
  // Only now, so that an interrupted update leaves the ref on a snapshot that works.
  KVRELAY_RETURN_IF_ERROR(cache.WriteRef(id.revision, commit));
  return cache.Snapshot(commit);
}

absl::StatusOr<fs::path> Resolve(const ModelId& id, const HubOptions& options) {
  const RepoCache cache(options.cache_dir, id.repo);
  const std::optional<std::string> known = cache.ReadRef(id.revision);
  const absl::Status cached =
      known ? CheckComplete(cache, *known)
            : absl::NotFoundError("it is neither a local folder nor in the cache");

  if (options.offline) {
    if (cached.ok()) return cache.Snapshot(*known);
    return Error(cached.code(), cached.message(), " (", options.cache_dir.string(),
                 "), and HF_HUB_OFFLINE is set; unset it to download");
  }
  absl::StatusOr<fs::path> latest = FetchLatest(id, cache, cached.ok(), options);
  if (latest.ok() || !cached.ok()) return latest;
  LogWarning("using the cached ", id.repo, " without updating it: ", latest.status().message());
  return cache.Snapshot(*known);
}

}  // namespace
}  // namespace hub

absl::StatusOr<std::filesystem::path> ResolveModel(std::string_view model) {
  return ResolveModel(model, HubOptions::FromEnvironment());
}

absl::StatusOr<std::filesystem::path> ResolveModel(std::string_view model,
                                                   const HubOptions& options) {
  std::error_code error;
  if (std::filesystem::exists(model, error)) return model;
  const absl::StatusOr<hub::ModelId> id = hub::ParseModelId(model);
  if (!id.ok()) {
    return error ? absl::ErrnoToStatus(error.value(), Cat("cannot read ", model)) : id.status();
  }
  absl::StatusOr<std::filesystem::path> snapshot = hub::Resolve(*id, options);
  if (!snapshot.ok()) return Annotate(snapshot.status(), Cat("model ", model));
  return snapshot;
}

}  // namespace kvrelay
