#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace kvrelay {

// The small files that describe a model, such as config.json and tokenizer.json. They lie in a
// folder or, for a checkpoint that describes itself as GGUF does, are made when they are read.
class ModelFiles {
 public:
  using Maker = std::function<absl::StatusOr<nlohmann::json>()>;
  using Makers = std::map<std::string, Maker, std::less<>>;

  // Implicit, because a folder is the usual case.
  ModelFiles(std::filesystem::path folder);  // NOLINT(google-explicit-constructor)
  // The files of `checkpoint`, by name. Each is a JSON object.
  ModelFiles(std::filesystem::path checkpoint, Makers makers);

  // The folder or the checkpoint.
  const std::filesystem::path& location() const { return location_; }
  bool is_folder() const { return makers_.empty(); }

  bool Has(std::string_view name) const;

  // What a message calls the file. In a folder, that is its path.
  std::string PathOf(std::string_view name) const;

  // An error names the file. It is NOT_FOUND if there is none.
  absl::StatusOr<nlohmann::json> ReadObject(std::string_view name) const;
  // The same, but a missing file gives an empty object.
  absl::StatusOr<nlohmann::json> ReadOptionalObject(std::string_view name) const;

 private:
  std::filesystem::path location_;
  Makers makers_;
};

}  // namespace kvrelay
