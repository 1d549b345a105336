#include "tests/support/files.h"

#include <cstdlib>
#include <fstream>

#include "common/base/check.h"
#include "common/base/file.h"

namespace kvrelay::test {

namespace fs = std::filesystem;

fs::path SourcePath(std::string_view relative) {
  // scripts/gpu-check moves some tests and their data to another machine.
  const char* const moved = std::getenv("KVRELAY_SOURCE_DIR");
  return fs::path(moved != nullptr ? moved : KVRELAY_SOURCE_DIR) / relative;
}

fs::path DataPath(std::string_view relative) { return SourcePath("tests/data") / relative; }
fs::path ProgramPath(std::string_view name) { return fs::path(KVRELAY_BINARY_DIR) / "bin" / name; }

std::string Slurp(const fs::path& path) { return ReadFile(path).value(); }

void WriteFile(const fs::path& path, std::string_view contents) {
  fs::create_directories(path.parent_path());
  std::ofstream file(path, std::ios::binary);
  KVRELAY_CHECK((file << contents).flush().good());
}

TempDir::TempDir() {
  std::string pattern = fs::temp_directory_path() / "kvrelay-test-XXXXXX";
  KVRELAY_CHECK(mkdtemp(pattern.data()) != nullptr);
  path_ = pattern;
}

TempDir::TempDir(const fs::path& original) : TempDir() {
  fs::copy(original, path_, fs::copy_options::recursive);
}

TempDir::~TempDir() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace kvrelay::test
