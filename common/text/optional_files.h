// The files that a model's folder may lack.
#pragma once

#include <filesystem>

#include "common/base/file.h"
#include "common/base/json.h"

namespace kvrelay {

// Reads a JSON object, or returns an empty one if there is no such file.
inline absl::StatusOr<Json> ReadOptionalObject(const std::filesystem::path& path) {
  if (!IsPresent(path)) return Json::object();
  return ReadJsonObject(path);
}

}  // namespace kvrelay
