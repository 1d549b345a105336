#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace kvrelay {

// What a model's folder says about chat, found where transformers looks for it.
struct TemplateFiles {
  struct Source {
    std::string origin;  // for errors: the file, and the member within it
    std::string text;
  };

  std::map<std::string, Source> templates;            // by name; a lone one is "default"
  std::map<std::string, std::string> special_tokens;  // "bos_token" to "<s>"; empty if no template
  std::optional<std::vector<std::string>> control_tokens;  // chat_control_tokens, if it is given
};

absl::StatusOr<TemplateFiles> ReadTemplateFiles(const std::filesystem::path& folder);

}  // namespace kvrelay
