#include "common/model/gguf/metadata.h"

#include <utility>

#include "common/base/json.h"

namespace kvrelay::gguf {

Settings SettingsUnder(const Header& header, const std::string& prefix, const std::string& origin) {
  Json object = Json::object();
  for (auto entry = header.metadata.lower_bound(prefix);
       entry != header.metadata.end() && entry->first.starts_with(prefix); ++entry) {
    object[entry->first.substr(prefix.size())] = entry->second.ToJson();
  }
  return {std::move(object), origin, prefix};
}

std::string ArchitectureOf(const Header& header) {
  const auto found = header.metadata.find("general.architecture");
  if (found == header.metadata.end()) return "";
  const Json value = found->second.ToJson();
  return value.is_string() ? value.get<std::string>() : "";
}

}  // namespace kvrelay::gguf
