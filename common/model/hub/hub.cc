#include "common/model/hub/hub.h"

#include <set>
#include <vector>

#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/model/hub/cache.h"
#include "common/model/hub/download.h"
#include "common/model/hub/model_id.h"
#include "common/model/hub/remote.h"
#include "common/model/weights_files.h"

namespace kvrelay {
namespace hub {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;

constexpr const char* kConfig = "config.json";
constexpr const char* kTokenizer = "tokenizer.json";
// What stands in for kTokenizer.
constexpr const char* kVocab = "vocab.json";
constexpr const char* kMerges = "merges.txt";
constexpr const char* kAddedTokens = "added_tokens.json";  // optional
constexpr const char* kTemplate = "chat_template.jinja";
constexpr const char* kToolTemplate = "additional_chat_templates/tool_use.jinja";  // optional
constexpr const char* kOptionalFiles[] = {"generation_config.json", "tokenizer_config.json",
                                          "special_tokens_map.json", kTemplate};

absl::StatusOr<std::set<std::string>> ReadShardNames(const fs::path& index_path) {
  KVRELAY_ASSIGN_OR_RETURN(const Json index, ReadJsonObject(index_path));
  const std::string index_name = index_path.filename();
  const Json* weight_map = FindMember(index, "weight_map");
  if (weight_map == nullptr || !weight_map->is_object() || weight_map->empty()) {
    return InvalidArgument(index_name, " has no weight_map");
  }
  std::set<std::string> names;
  for (const Json& shard : *weight_map) {
    const auto* name = shard.get_ptr<const std::string*>();
    if (name == nullptr || !IsPlainName(*name)) {
      return InvalidArgument(index_name, " names the shard ",
                             name != nullptr ? *name : shard.type_name(),
                             ", which is not a plain file name");
    }
    names.insert(*name);
  }
  return names;
}

// The weights files that a model would be loaded from.
absl::StatusOr<std::set<std::string>> NeededWeights(const RepoCache& cache,
                                                    const std::string& commit) {
  for (const WeightsFiles& names : kWeightsFiles) {
    if (cache.Has(commit, names.single)) return std::set<std::string>{names.single};
    if (cache.Has(commit, names.index)) return ReadShardNames(cache.Snapshot(commit) / names.index);
  }
  return std::set<std::string>{kWeightsFiles[0].single};
}

// Fails with the name of a file that the snapshot lacks and a model cannot do without.
absl::Status CheckComplete(const RepoCache& cache, const std::string& commit) {
  KVRELAY_ASSIGN_OR_RETURN(std::set<std::string> names, NeededWeights(cache, commit));
  const bool has_vocab = !cache.Has(commit, kTokenizer) && cache.Has(commit, kVocab);
  names.insert({kConfig, has_vocab ? kMerges : kTokenizer});
  for (const std::string& name : names) {
    if (!cache.Has(commit, name)) return absl::NotFoundError(Cat("the cache lacks its ", name));
  }
  return absl::OkStatus();
}

// Fills in one snapshot. Files that it has, or is known to lack, cost no request.
class SnapshotFetcher {
 public:
  SnapshotFetcher(RemoteRepo& remote, const RepoCache& cache, std::string commit,
                  const HubOptions& options)
      : remote_(remote), cache_(cache), commit_(std::move(commit)), options_(options) {}

  // The weights come last, so that a snapshot which has them has its optional files too.
  absl::Status FetchAll() {
    KVRELAY_RETURN_IF_ERROR(Require(kConfig));
    KVRELAY_RETURN_IF_ERROR(FetchTokenizer());
    for (const char* name : kOptionalFiles) KVRELAY_RETURN_IF_ERROR(FetchOptional(name));
    if (cache_.Has(commit_, kTemplate)) KVRELAY_RETURN_IF_ERROR(FetchOptional(kToolTemplate));
    KVRELAY_RETURN_IF_ERROR(FetchWeights());
    // Only now, so that a model that was refused is asked about afresh.
    for (const char* name : passed_over_) cache_.NoteAbsent(commit_, name);
    return absl::OkStatus();
  }

 private:
  absl::Status FetchTokenizer() {
    KVRELAY_ASSIGN_OR_RETURN(const bool is_one_file, FetchChoice(kTokenizer));
    if (is_one_file) return absl::OkStatus();
    KVRELAY_ASSIGN_OR_RETURN(const bool has_vocab, Fetch(kVocab));
    if (!has_vocab) return Lacks(Cat(kTokenizer, ", nor ", kVocab, " with ", kMerges));
    KVRELAY_RETURN_IF_ERROR(FetchOptional(kAddedTokens));
    return Require(kMerges);
  }

  absl::Status FetchWeights() {
    for (const WeightsFiles& names : kWeightsFiles) {
      if (cache_.Has(commit_, names.single) || !cache_.Has(commit_, names.index)) {
        KVRELAY_ASSIGN_OR_RETURN(const bool is_one_file, FetchChoice(names.single));
        if (is_one_file) return absl::OkStatus();
      }
      KVRELAY_ASSIGN_OR_RETURN(const bool is_sharded, FetchChoice(names.index));
      if (is_sharded) return FetchShards(names.index);
    }
    return Lacks(kAnyWeightsFile);
  }

  absl::Status FetchShards(const char* index) {
    KVRELAY_ASSIGN_OR_RETURN(const auto shards, ReadShardNames(cache_.Snapshot(commit_) / index));
    for (const std::string& name : shards) KVRELAY_RETURN_IF_ERROR(Require(name));
    return absl::OkStatus();
  }

  absl::Status FetchOptional(const char* name) {
    if (cache_.IsKnownAbsent(commit_, name)) return absl::OkStatus();
    KVRELAY_ASSIGN_OR_RETURN(const bool found, Fetch(name));
    if (!found) cache_.NoteAbsent(commit_, name);
    return absl::OkStatus();
  }

  // For a file that another can stand in for.
  absl::StatusOr<bool> FetchChoice(const char* name) {
    if (!cache_.Has(commit_, name) && cache_.IsKnownAbsent(commit_, name)) return false;
    KVRELAY_ASSIGN_OR_RETURN(const bool found, Fetch(name));
    if (!found) passed_over_.push_back(name);
    return found;
  }

  static absl::Status Lacks(std::string_view what) {
    return Error(StatusCode::kNotFound, "it has no ", what,
                 "; choose a copy of the model in the format of transformers");
  }

  absl::Status Require(const std::string& name) {
    KVRELAY_ASSIGN_OR_RETURN(const bool found, Fetch(name));
    return found ? absl::OkStatus() : Lacks(name);
  }

  // False if the commit has no such file.
  absl::StatusOr<bool> Fetch(const std::string& name) {
    if (cache_.Has(commit_, name)) return true;
    KVRELAY_ASSIGN_OR_RETURN(const std::optional<RemoteFile> file, remote_.Find(commit_, name));
    if (!file) return false;
    KVRELAY_RETURN_IF_ERROR(Download(remote_, *file, cache_, commit_, options_));
    return true;
  }

  RemoteRepo& remote_;
  const RepoCache& cache_;
  std::string commit_;
  std::vector<const char*> passed_over_;
  const HubOptions& options_;
};

absl::StatusOr<fs::path> FetchLatest(const ModelId& id, const RepoCache& cache, bool is_warm,
                                     const HubOptions& options) {
  RemoteRepo remote(id.repo, options, is_warm);
  std::string commit = id.revision;
  if (!(is_warm && IsCommit(commit))) {
    KVRELAY_ASSIGN_OR_RETURN(commit, remote.ResolveRevision(id.revision));
  }
  if (IsCommit(id.revision) && commit != id.revision) {
    return Error(StatusCode::kNotFound, options.endpoint, " serves commit ", commit, " instead");
  }
  KVRELAY_RETURN_IF_ERROR(SnapshotFetcher(remote, cache, commit, options).FetchAll());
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
  // Checked again, as the update may have begun to add weights that are preferred to those there.
  if (latest.ok() || !cached.ok() || !CheckComplete(cache, *known).ok()) return latest;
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
