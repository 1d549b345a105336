#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace kvrelay::test {

// A path in the repository, under tests/data, and under the build's bin folder.
std::filesystem::path SourcePath(std::string_view relative);
std::filesystem::path DataPath(std::string_view relative);
std::filesystem::path ProgramPath(std::string_view name);

// These abort on failure. WriteFile creates missing folders.
std::string Slurp(const std::filesystem::path& path);
void WriteFile(const std::filesystem::path& path, std::string_view contents);

// A fresh folder that is removed with this object.
class TempDir {
 public:
  TempDir();
  // Starts as a copy of the folder `original`.
  explicit TempDir(const std::filesystem::path& original);
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace kvrelay::test
