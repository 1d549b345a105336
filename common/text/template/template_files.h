#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/base/model_files.h"

namespace kvrelay {

// What a model's folder says about chat, found where transformers looks for it.
struct TemplateFiles {
  struct Source {
    std::string origin;  // The file, and the member within it, for error messages.
    std::string text;
  };

  std::map<std::string, Source> templates;  // By name. A lone template is "default".
  // Such as "bos_token" to "<s>". Empty without a template.
  std::map<std::string, std::string> special_tokens;
  std::optional<std::vector<std::string>> control_tokens;  // chat_control_tokens, if it is given
};

absl::StatusOr<TemplateFiles> ReadTemplateFiles(const ModelFiles& files);

}  // namespace kvrelay
