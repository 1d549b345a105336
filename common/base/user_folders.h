// Where the environment says that downloads and quantised weights are kept.
#pragma once

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <string>

namespace kvrelay {

// The first of these variables that is set and not empty.
inline std::string Variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return "";
}

inline std::filesystem::path HomeFolder() {
  if (const std::string home = Variable({"HOME"}); !home.empty()) return home;
  passwd entry{};
  passwd* found = nullptr;
  char strings[4096];
  getpwuid_r(getuid(), &entry, strings, sizeof strings, &found);
  return found != nullptr ? found->pw_dir : "/";
}

// As Variable(), with a leading "~/" expanded.
inline std::filesystem::path PathVariable(std::initializer_list<const char*> names,
                                          const std::filesystem::path& fallback) {
  const std::string value = Variable(names);
  if (value.empty()) return fallback;
  return value.starts_with("~/") ? HomeFolder() / value.substr(2) : std::filesystem::path(value);
}

inline std::filesystem::path UserCacheFolder() {
  return PathVariable({"XDG_CACHE_HOME"}, HomeFolder() / ".cache");
}

}  // namespace kvrelay
