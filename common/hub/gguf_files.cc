#include "common/hub/gguf_files.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <list>
#include <set>
#include <utility>

#include "common/base/status.h"
#include "common/format/gguf/header.h"
#include "common/hub/file_fetcher.h"
#include "common/hub/model_id.h"

namespace kvrelay::hub {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;

// A header is parsed once this much has arrived, and again at each doubling.
constexpr size_t kFirstHeaderBytes = 64 << 10;

// A digit follows each.
constexpr std::string_view kTypePrefixes[] = {"q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"};

std::string Lower(std::string_view text) { return absl::AsciiStrToLower(std::string(text)); }

std::string StemOfFile(const std::string& file) {
  return std::string(gguf::StemOf(fs::path(file).filename().string()));
}

bool IsTypeName(std::string_view part) {
  const std::string name = Lower(part);
  return std::ranges::any_of(kTypePrefixes, [&](std::string_view prefix) {
    return name.starts_with(prefix) && absl::ascii_isdigit(name[prefix.size()]);
  });
}

// "Q4_K_M" in "model-Q4_K_M-imat.gguf": the last part of the name that looks like a type, or else
// the very last. Unsloth's "UD-" belongs to the tag, as it marks other weights.
std::string TagOf(const std::string& file) {
  const std::vector<std::string> parts = absl::StrSplit(StemOfFile(file), absl::ByAnyChar("-."));
  const auto type = std::find_if(parts.rbegin(), parts.rend(), IsTypeName);
  if (type == parts.rend()) return parts.back();
  return type + 1 != parts.rend() && type[1] == "UD" ? "UD-" + *type : *type;
}

// The first file of each model. Image encoders, prediction heads and importance matrices are GGUF
// files too, but no models.
std::set<std::string> ModelsAmong(const std::vector<std::string>& files) {
  std::set<std::string> models;
  for (const std::string& file : files) {
    const std::string name = Lower(fs::path(file).filename().string());
    const bool is_other = absl::StrContains(name, "mmproj") || name.starts_with("mtp-") ||
                          (absl::StrContains(name, "imatrix") && !IsTypeName(TagOf(file)));
    if (gguf::IsGgufName(name) && !is_other && IsPlainPath(file)) {
      models.insert(gguf::FirstSplitName(file));
    }
  }
  return models;
}

absl::StatusOr<std::string> ChooseModel(const std::vector<std::string>& files,
                                        const std::string& tag) {
  const std::string wanted = Lower(tag);
  std::vector<std::string> chosen;
  for (const std::string& model : ModelsAmong(files)) {
    if (model == tag) return model;
    const std::string stem = Lower(StemOfFile(model));
    if (Lower(TagOf(model)) == wanted || stem == gguf::StemOf(wanted)) chosen.push_back(model);
  }
  if (chosen.size() == 1) return chosen.front();
  if (chosen.size() > 1) {
    return InvalidArgument("it has several files for ", tag, "; after the colon, give one of ",
                           absl::StrJoin(chosen, ", "));
  }
  const std::string tags = ListGgufTags(files);
  if (tags.empty()) {
    return Error(StatusCode::kNotFound, "it has no GGUF model; leave out :", tag,
                 ", or name a repository of GGUF files");
  }
  return Error(StatusCode::kNotFound, "it has no GGUF file for ", tag, "; choose one of ", tags);
}

absl::Status CheckComplete(const RepoCache& cache, const std::string& commit,
                           const std::string& model) {
  for (const std::string& name : gguf::SplitNames(model)) {
    KVRELAY_RETURN_IF_ERROR(CheckPresent(cache, commit, name));
    KVRELAY_RETURN_IF_ERROR(CheckSize(cache, commit, name));
  }
  return absl::OkStatus();
}

absl::Status LacksSplit(const std::string& name) {
  return Error(StatusCode::kNotFound, "it has no ", name, ", so the model is incomplete");
}

// Reads a file into `start` until that holds its header.
absl::StatusOr<gguf::Header> ReadHeader(RemoteRepo& remote, const RemoteFile& file,
                                        std::string& start) {
  size_t next_try = kFirstHeaderBytes;
  const RemoteRepo::Sink sink = [&](int64_t offset, std::string_view bytes) {
    start.resize(offset);
    start += bytes;
    if (start.size() < next_try) return absl::OkStatus();
    next_try = 2 * start.size();
    const bool needs_more = absl::IsDataLoss(gguf::ParseHeader(start).status());
    return needs_more ? absl::OkStatus() : absl::CancelledError();
  };
  const absl::Status status = remote.ReadWithRetries(file, sink);
  if (!absl::IsCancelled(status)) KVRELAY_RETURN_IF_ERROR(status);
  return gguf::ParseHeader(start);
}

absl::Status CheckHeaders(RemoteRepo& remote, const std::string& commit, const std::string& model,
                          const HubOptions& options) {
  std::list<std::string> starts;
  std::vector<gguf::Header> headers;
  for (const std::string& name : gguf::SplitNames(model)) {
    KVRELAY_ASSIGN_OR_RETURN(const Lookup lookup, remote.Find(commit, name));
    if (!lookup.file) return LacksSplit(name);
    absl::StatusOr<gguf::Header> header = ReadHeader(remote, *lookup.file, starts.emplace_back());
    if (!header.ok()) return Annotate(header.status(), name);
    headers.push_back(*std::move(header));
  }
  const absl::StatusOr<gguf::Header> whole = gguf::JoinSplits(std::move(headers));
  if (!whole.ok()) return Annotate(whole.status(), model);
  return options.check_gguf_header ? options.check_gguf_header(model, *whole) : absl::OkStatus();
}

}  // namespace

std::string ListGgufTags(const std::vector<std::string>& files) {
  std::set<std::string> tags;
  for (const std::string& model : ModelsAmong(files)) tags.insert(TagOf(model));
  return absl::StrJoin(tags, ", ");
}

absl::StatusOr<fs::path> FindCachedGguf(const RepoCache& cache, const std::string& commit,
                                        const std::string& tag) {
  const fs::path folder = cache.Snapshot(commit);
  std::vector<std::string> files;
  std::error_code error;
  for (fs::recursive_directory_iterator it(folder, error), end; !error && it != end;
       it.increment(error)) {
    files.push_back(it->path().lexically_relative(folder));
  }
  const absl::StatusOr<std::string> model = ChooseModel(files, tag);
  if (absl::IsNotFound(model.status())) {
    return Error(StatusCode::kNotFound, "the cache lacks its GGUF file for ", tag);
  }
  KVRELAY_RETURN_IF_ERROR(model.status());
  KVRELAY_RETURN_IF_ERROR(CheckComplete(cache, commit, *model));
  return folder / *model;
}

absl::StatusOr<fs::path> FetchGguf(RemoteRepo& remote, const RepoCache& cache,
                                   const std::string& commit, const std::string& tag,
                                   const HubOptions& options) {
  if (auto cached = FindCachedGguf(cache, commit, tag); cached.ok()) return cached;
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<std::string> files, remote.ListFiles(commit));
  KVRELAY_ASSIGN_OR_RETURN(const std::string model, ChooseModel(files, tag));
  KVRELAY_RETURN_IF_ERROR(CheckHeaders(remote, commit, model, options));
  FileFetcher fetcher(remote, cache, commit, options);
  for (const std::string& name : gguf::SplitNames(model)) {
    KVRELAY_ASSIGN_OR_RETURN(const bool found, fetcher.Fetch(name));
    if (!found) return LacksSplit(name);
  }
  return cache.Snapshot(commit) / model;
}

}  // namespace kvrelay::hub
