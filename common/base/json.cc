#include "common/base/json.h"

#include "common/base/file.h"
#include "common/base/status.h"

namespace kvrelay {

absl::StatusOr<Json> ParseJson(std::string_view text) {
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();  // "[json.exception.kind.id] description"
    return InvalidArgument("not valid JSON: ", what.substr(what.find("] ") + 2));
  }
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  absl::StatusOr<Json> json = ParseJson(text);
  if (!json.ok()) return Annotate(json.status(), path.string());
  if (!json->is_object()) return InvalidArgument(path.string(), " does not hold a JSON object");
  return json;
}

const Json* FindMember(const Json& object, std::string_view key) {
  const auto member = object.find(key);
  return member == object.end() || member->is_null() ? nullptr : &*member;
}

}  // namespace kvrelay
