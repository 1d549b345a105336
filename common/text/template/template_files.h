#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <map>
#include <string>

namespace kvrelay {

// What a model's folder says about chat, found where transformers looks for it.
struct TemplateFiles {
  struct Source {
    std::string origin;  // for errors: the file, and the member within it
    std::string text;
  };

  std::map<std::string, Source> templates;            // by name; a lone one is "default"
  std::map<std::string, std::string> special_tokens;  // "bos_token" to "<s>"; empty if no template
};

absl::StatusOr<TemplateFiles> ReadTemplateFiles(const std::filesystem::path& folder);

}  // namespace kvrelay
