// Chooses one of a repository's GGUF models by a tag such as Q4_K_M, and fetches only its files.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>
#include <vector>

#include "common/hub/cache.h"
#include "common/hub/hub.h"
#include "common/hub/remote.h"

namespace kvrelay::hub {

// The tags by which the GGUF models among `files` can be chosen, joined by commas.
std::string ListGgufTags(const std::vector<std::string>& files);

// Returns the model's first file, if the snapshot has all of them. Otherwise the error is
// NOT_FOUND.
absl::StatusOr<std::filesystem::path> FindCachedGguf(const RepoCache& cache,
                                                     const std::string& commit,
                                                     const std::string& tag);

// Returns that file after downloading what is missing.
absl::StatusOr<std::filesystem::path> FetchGguf(RemoteRepo& remote, const RepoCache& cache,
                                                const std::string& commit, const std::string& tag,
                                                const HubOptions& options);

}  // namespace kvrelay::hub
