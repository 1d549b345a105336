#include "common/hub/model_id.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <optional>

#include "common/base/status.h"

namespace kvrelay::hub {
namespace {

bool IsRepo(std::string_view repo) {
  // "--" stands for the slash in the cache's folder names.
  return repo.size() <= 200 && std::count(repo.begin(), repo.end(), '/') <= 1 &&
         IsPlainPath(repo) && repo.find("--") == std::string_view::npos &&
         !repo.ends_with(".safetensors") && !repo.ends_with(".json") && !repo.ends_with(".gguf");
}

// The text from the first `mark` up to the next `other_mark`, or to the end.
std::optional<std::string_view> PartAfter(char mark, char other_mark, std::string_view text) {
  const size_t start = text.find(mark);
  if (start == std::string_view::npos) return std::nullopt;
  text.remove_prefix(start + 1);
  return text.substr(0, text.find(other_mark));
}

}  // namespace

absl::StatusOr<ModelId> ParseModelId(std::string_view text) {
  if (text.empty()) return InvalidArgument("the model is empty; give a hub id, a folder or a file");
  const std::string_view repo = text.substr(0, text.find_first_of("@:"));
  const std::string_view revision = PartAfter('@', ':', text).value_or("main");
  const std::optional<std::string_view> tag = PartAfter(':', '@', text);
  if (!IsRepo(repo)) {
    return Error(absl::StatusCode::kNotFound, "there is no folder or file \"", text,
                 "\", and it is not a hub id such as org/name");
  }
  if (revision.size() > 255 || std::ranges::count(text, '@') > 1 || !IsPlainPath(revision)) {
    return InvalidArgument("\"", revision, "\" in ", text, " is not a branch, a tag or a commit");
  }
  if (tag && (!IsPlainPath(*tag) || std::ranges::count(text, ':') > 1)) {
    return InvalidArgument("\"", *tag, "\" in ", text, " is not a GGUF type such as Q4_K_M");
  }
  return ModelId{std::string(repo), std::string(revision), std::string(tag.value_or(""))};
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
