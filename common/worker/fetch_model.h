// Header-only, so that the kvrelay command can fetch a model without linking a worker.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string_view>

#include "common/base/status.h"
#include "common/hub/hub.h"
#include "common/model/config.h"
#include "common/model/gguf/gguf_checkpoint.h"
#include "common/text/tokenizer.h"

namespace kvrelay {

// Returns the local path of the model that a --model flag names, after downloading it if need be.
// A model that no worker could serve is refused before its weights are downloaded. Its chat
// template is not checked, since --chat-template can replace that.
inline absl::StatusOr<std::filesystem::path> FetchModel(std::string_view model) {
  HubOptions options = HubOptions::FromEnvironment();
  const auto check = [](const ModelFiles& files) -> absl::Status {
    KVRELAY_RETURN_IF_ERROR(CheckArchitecture(files));
    return Tokenizer::Load(files).status();
  };
  options.check_before_weights = check;
  options.check_gguf_header = [check](const std::string& name, const gguf::Header& header) {
    return check(gguf::FilesOf(name, header));
  };
  return ResolveModel(model, options);
}

}  // namespace kvrelay
