#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/model_files.h"

namespace kvrelay {

// Typed, range-checked access to an object in a JSON settings file.
//
// A key that is absent or null yields the fallback. So does a bad value, which is also recorded:
// read everything, then ask status() for the first refusal. Copies and sections share that record.
class Settings {
 public:
  // A float holds every integer up to this exactly.
  static constexpr int kMaxInt = 1 << 24;

  static absl::StatusOr<Settings> Open(const ModelFiles& files, std::string_view name);
  // A refusal starts with `origin`, and puts `prefix` before the key.
  Settings(nlohmann::json object, std::string origin, std::string prefix = "");

  // Whether `key` has a value other than null.
  bool Has(std::string_view key) const;
  // Whether `key` is there and null.
  bool IsNull(std::string_view key) const;
  // Whether `key` is this text. A value of another type is no fault.
  bool IsText(std::string_view key, std::string_view text) const;
  std::vector<std::string> Keys() const;

  bool Flag(std::string_view key, bool fallback);
  int Int(std::string_view key, int fallback, int min = 1, int max = kMaxInt);
  double Number(std::string_view key, double fallback, double min, double max);
  std::string Text(std::string_view key, std::string_view fallback);

  // These return an empty value for an absent key. A lone integer counts as a list of one.
  std::vector<int> Ints(std::string_view key);
  std::vector<double> Numbers(std::string_view key, double min, double max);
  std::vector<std::string> Texts(std::string_view key);
  Settings Section(std::string_view key);

  // Records "<file>: <key> is <value>, but <reason>".
  void Refuse(std::string_view key, std::string_view reason);
  // The same, for a sound value that is beyond what is implemented.
  void RefuseUnsupported(std::string_view key, std::string_view reason);

  absl::Status status() const;

 private:
  struct File;

  Settings(std::shared_ptr<File> file, const nlohmann::json& object, std::string prefix);

  void Record(absl::StatusCode code, std::string_view key, std::string_view reason);

  std::shared_ptr<File> file_;
  const nlohmann::json* object_;
  std::string prefix_;  // "section." or empty
};

}  // namespace kvrelay
