#include "common/hub/hub.h"

#include <iterator>
#include <set>
#include <vector>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/format/weights_files.h"
#include "common/hub/cache.h"
#include "common/hub/file_fetcher.h"
#include "common/hub/gguf_files.h"
#include "common/hub/model_id.h"
#include "common/hub/remote.h"

namespace kvrelay {
namespace hub {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;

constexpr const char* kConfig = "config.json";
constexpr const char* kTokenizer = "tokenizer.json";
// The files that older checkpoints have instead of kTokenizer.
constexpr const char* kVocab = "vocab.json";
constexpr const char* kMerges = "merges.txt";
constexpr const char* kAddedTokens = "added_tokens.json";  // Optional.
constexpr const char* kTemplate = "chat_template.jinja";
constexpr const char* kToolTemplate = "additional_chat_templates/tool_use.jinja";  // Optional.
constexpr const char* kOptionalFiles[] = {"generation_config.json",  "tokenizer_config.json",
                                          "special_tokens_map.json", "chat_template.json",
                                          "hf_quant_config.json",    kTemplate};

// The index came from the server, and its names become paths in the cache, so they must be plain.
absl::StatusOr<std::set<std::string>> ReadShardNames(const fs::path& index_path) {
  KVRELAY_ASSIGN_OR_RETURN(const ShardIndex index, ReadShardIndex(index_path));
  const std::string index_name = index_path.filename();
  if (index.empty()) return InvalidArgument(index_name, " has an empty weight_map");
  std::set<std::string> names;
  for (const auto& [name, tensors] : index) {
    if (!IsPlainName(name)) {
      return InvalidArgument(index_name, " names the shard ", name,
                             ", which is not a plain file name");
    }
    names.insert(name);
  }
  return names;
}

// Returns the weights files that the model would be loaded from, whether or not the snapshot has
// them.
absl::StatusOr<std::set<std::string>> NeededWeights(const RepoCache& cache,
                                                    const std::string& commit) {
  const fs::path folder = cache.Snapshot(commit);
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListWeightsCandidates(folder));
  for (const std::string& name : names) {
    if (!cache.Has(commit, name)) continue;
    if (IsIndex(name)) return ReadShardNames(folder / name);
    return std::set<std::string>{name};
  }
  return std::set<std::string>{names[0]};
}

// Fails with NOT_FOUND if the snapshot lacks a required file, or has one whose size is no longer
// what the hub reported.
absl::Status CheckComplete(const RepoCache& cache, const std::string& commit) {
  KVRELAY_RETURN_IF_ERROR(CheckNoAdapter(cache.Snapshot(commit)));
  KVRELAY_ASSIGN_OR_RETURN(std::set<std::string> names, NeededWeights(cache, commit));
  const bool has_vocab = !cache.Has(commit, kTokenizer) && cache.Has(commit, kVocab);
  names.insert({kConfig, has_vocab ? kMerges : kTokenizer});
  for (const std::string& name : names) KVRELAY_RETURN_IF_ERROR(CheckPresent(cache, commit, name));
  names.insert(std::begin(kOptionalFiles), std::end(kOptionalFiles));
  names.insert({kVocab, kAddedTokens, kToolTemplate});
  for (const std::string& name : names) KVRELAY_RETURN_IF_ERROR(CheckSize(cache, commit, name));
  return absl::OkStatus();
}

// Downloads what one snapshot lacks of a model in the format of transformers.
class SnapshotFetcher {
 public:
  SnapshotFetcher(RemoteRepo& remote, const RepoCache& cache, std::string commit,
                  const HubOptions& options)
      : remote_(remote), cache_(cache), commit_(std::move(commit)), options_(options) {}

  // The weights come last, so that a snapshot which has them has its optional files too.
  absl::Status FetchAll() {
    // An adapter is checked for first, because its repository usually has none of the other files.
    KVRELAY_RETURN_IF_ERROR(Fetch(kAdapterConfig).status());
    KVRELAY_RETURN_IF_ERROR(CheckNoAdapter(folder_));
    KVRELAY_RETURN_IF_ERROR(Require(kConfig));
    KVRELAY_RETURN_IF_ERROR(FetchTokenizer());
    for (const char* name : kOptionalFiles) KVRELAY_RETURN_IF_ERROR(Fetch(name).status());
    if (cache_.Has(commit_, kTemplate)) KVRELAY_RETURN_IF_ERROR(Fetch(kToolTemplate).status());
    if (options_.check_before_weights && !CheckComplete(cache_, commit_).ok()) {
      KVRELAY_RETURN_IF_ERROR(options_.check_before_weights(folder_));
    }
    KVRELAY_RETURN_IF_ERROR(FetchWeights());
    files_.Finish();
    return absl::OkStatus();
  }

 private:
  absl::Status FetchTokenizer() {
    KVRELAY_ASSIGN_OR_RETURN(const bool is_one_file, Fetch(kTokenizer));
    if (is_one_file) return absl::OkStatus();
    KVRELAY_ASSIGN_OR_RETURN(const bool has_vocab, Fetch(kVocab));
    if (!has_vocab) return Lacks(Cat(kTokenizer, ", nor ", kVocab, " with ", kMerges));
    KVRELAY_RETURN_IF_ERROR(Fetch(kAddedTokens).status());
    return Require(kMerges);
  }

  absl::Status FetchWeights() {
    KVRELAY_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListWeightsCandidates(folder_));
    for (const std::string& name : names) {
      if (!IsPlainPath(name)) {
        return InvalidArgument("config.json names the weights ", name,
                               ", which is not a plain path");
      }
      KVRELAY_ASSIGN_OR_RETURN(const bool found, Fetch(name));
      if (found) return IsIndex(name) ? FetchShards(name) : absl::OkStatus();
    }
    return Lacks(names.size() > 1
                     ? kAnyWeightsFile
                     : Cat(names[0], ", which config.json names in transformers_weights"));
  }

  absl::Status FetchShards(const std::string& index) {
    KVRELAY_ASSIGN_OR_RETURN(const auto shards, ReadShardNames(folder_ / index));
    for (const std::string& name : shards) KVRELAY_RETURN_IF_ERROR(Require(name));
    return absl::OkStatus();
  }

  absl::Status Lacks(std::string_view what) {
    const std::string tags =
        ListGgufTags(remote_.ListFiles(commit_).value_or(std::vector<std::string>()));
    return Error(StatusCode::kNotFound, "it has no ", what,
                 tags.empty() ? "; choose a copy of the model in the format of transformers"
                              : "; for one of its GGUF files, add a colon and one of ",
                 tags);
  }

  absl::Status Require(const std::string& name) {
    KVRELAY_ASSIGN_OR_RETURN(const bool found, Fetch(name));
    return found ? absl::OkStatus() : Lacks(name);
  }

  absl::StatusOr<bool> Fetch(const std::string& name) { return files_.Fetch(name); }

  RemoteRepo& remote_;
  const RepoCache& cache_;
  const std::string commit_;
  const fs::path folder_ = cache_.Snapshot(commit_);
  const HubOptions& options_;
  FileFetcher files_{remote_, cache_, commit_, options_};
};

// The folder or file of the model, if the snapshot has all of it.
absl::StatusOr<fs::path> FindCached(const ModelId& id, const RepoCache& cache,
                                    const std::optional<std::string>& commit) {
  if (!commit) return absl::NotFoundError("it is neither a local folder nor in the cache");
  if (!id.gguf_tag.empty()) return FindCachedGguf(cache, *commit, id.gguf_tag);
  KVRELAY_RETURN_IF_ERROR(CheckComplete(cache, *commit));
  return cache.Snapshot(*commit);
}

absl::StatusOr<fs::path> FetchLatest(const ModelId& id, const RepoCache& cache, bool is_cached,
                                     const HubOptions& options) {
  RemoteRepo remote(id.repo, options, is_cached);
  std::string commit = id.revision;
  if (!(is_cached && IsCommit(commit))) {
    KVRELAY_ASSIGN_OR_RETURN(commit, remote.ResolveRevision(id.revision));
  }
  if (IsCommit(id.revision) && commit != id.revision) {
    return Error(StatusCode::kNotFound, options.endpoint, " serves commit ", commit, " instead");
  }
  fs::path model = cache.Snapshot(commit);
  if (id.gguf_tag.empty()) {
    KVRELAY_RETURN_IF_ERROR(SnapshotFetcher(remote, cache, commit, options).FetchAll());
  } else {
    KVRELAY_ASSIGN_OR_RETURN(model, FetchGguf(remote, cache, commit, id.gguf_tag, options));
  }
  // The ref is written last, so that an interrupted update leaves it on a snapshot that works.
  KVRELAY_RETURN_IF_ERROR(cache.WriteRef(id.revision, commit));
  return model;
}

absl::StatusOr<fs::path> Resolve(const ModelId& id, const HubOptions& options) {
  const RepoCache cache(options.cache_dir, id.repo);
  const std::optional<std::string> known = cache.ReadRef(id.revision);
  absl::StatusOr<fs::path> cached = FindCached(id, cache, known);
  if (options.offline) {
    if (!absl::IsNotFound(cached.status())) return cached;
    return Error(StatusCode::kNotFound, cached.status().message(), " (", options.cache_dir.string(),
                 "), and HF_HUB_OFFLINE is set; unset it to download");
  }
  absl::StatusOr<fs::path> latest = FetchLatest(id, cache, cached.ok(), options);
  // The old snapshot is checked again, since the failed update may have added part of a set of
  // weights that the loader would prefer.
  if (latest.ok() || !cached.ok() || !FindCached(id, cache, known).ok()) return latest;
  LogWarning("using the cached ", id.repo, " without updating it: ", latest.status().message());
  return cached;
}

}  // namespace
}  // namespace hub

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
