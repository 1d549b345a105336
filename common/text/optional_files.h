// The files that a model's folder may lack.
#pragma once

#include <filesystem>

#include "common/base/json.h"

namespace kvrelay {

// False for a broken link, so that reading it reports the cause.
inline bool IsAbsent(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::symlink_status(path, error).type() ==
         std::filesystem::file_type::not_found;
}

// An empty object if there is no such file.
inline absl::StatusOr<Json> ReadOptionalObject(const std::filesystem::path& path) {
  if (IsAbsent(path)) return Json::object();
  return ReadJsonObject(path);
}

}  // namespace kvrelay
