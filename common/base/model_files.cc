#include "common/base/model_files.h"

#include <utility>

#include "common/base/file.h"
#include "common/base/json.h"
#include "common/base/status.h"

namespace kvrelay {

ModelFiles::ModelFiles(std::filesystem::path folder) : location_(std::move(folder)) {}

ModelFiles::ModelFiles(std::filesystem::path checkpoint, Makers makers)
    : location_(std::move(checkpoint)), makers_(std::move(makers)) {}

bool ModelFiles::Has(std::string_view name) const {
  return is_folder() ? IsPresent(location_ / name) : makers_.contains(name);
}

std::string ModelFiles::PathOf(std::string_view name) const {
  return is_folder() ? (location_ / name).string()
                     : Cat(location_.string(), " (read as a ", name, ")");
}

absl::StatusOr<Json> ModelFiles::ReadObject(std::string_view name) const {
  if (is_folder()) return ReadJsonObject(location_ / name);
  const auto maker = makers_.find(name);
  if (maker != makers_.end()) return maker->second();
  return Error(absl::StatusCode::kNotFound, location_.string(), " has no ", name);
}

absl::StatusOr<Json> ModelFiles::ReadOptionalObject(std::string_view name) const {
  if (!Has(name)) return Json::object();
  return ReadObject(name);
}

}  // namespace kvrelay
