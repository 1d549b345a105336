#include "common/hub/model_id.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "common/base/status.h"

namespace kvrelay::hub {
namespace {

bool IsRepo(std::string_view repo) {
  // "--" stands for the slash in the cache's folder names.
  return repo.size() <= 200 && std::count(repo.begin(), repo.end(), '/') <= 1 &&
         IsPlainPath(repo) && repo.find("--") == std::string_view::npos &&
         !repo.ends_with(".safetensors") && !repo.ends_with(".json");
}

}  // namespace

absl::StatusOr<ModelId> ParseModelId(std::string_view text) {
  if (text.empty()) return InvalidArgument("the model is empty; give a hub id, a folder or a file");
  const size_t at = text.find('@');
  const std::string_view repo = text.substr(0, at);
  const std::string_view revision = at == std::string_view::npos ? "main" : text.substr(at + 1);
  if (!IsRepo(repo)) {
    return Error(absl::StatusCode::kNotFound, "there is no folder or file \"", text,
                 "\", and it is not a hub id such as org/name");
  }
  if (revision.size() > 255 || !IsPlainPath(revision)) {
    return InvalidArgument("\"", revision, "\" in ", text, " is not a branch, a tag or a commit");
  }
  return ModelId{std::string(repo), std::string(revision)};
}

bool IsPlainName(std::string_view name) {
  return !name.empty() && name[0] != '.' && std::all_of(name.begin(), name.end(), [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("-_.+=").find(c) != std::string_view::npos;
  });
}

bool IsPlainPath(std::string_view path) {
  const size_t slash = path.find('/');
  return IsPlainName(path.substr(0, slash)) &&
         (slash == std::string_view::npos || IsPlainPath(path.substr(slash + 1)));
}

bool IsLowerHex(std::string_view text, size_t num_digits) {
  return text.size() == num_digits &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace kvrelay::hub
