#include "common/model/weights_files.h"

#include <algorithm>
#include <iterator>

#include "common/base/file.h"
#include "common/base/status.h"
#include "common/model/settings.h"

namespace kvrelay {

namespace fs = std::filesystem;

absl::Status CheckNoAdapter(const fs::path& folder) {
  if (!IsPresent(folder / kAdapterConfig)) return absl::OkStatus();
  return Unimplemented((folder / kAdapterConfig).string(),
                       " describes a PEFT adapter, which transformers would apply and kvrelay "
                       "cannot; merge it with merge_and_unload() and save the result in a new "
                       "folder, or name a weights file to serve the base model alone");
}

absl::StatusOr<std::vector<std::string>> ListWeightsCandidates(const fs::path& folder) {
  constexpr std::string_view kKey = "transformers_weights";
  absl::StatusOr<Settings> config = Settings::Open(folder / "config.json");
  // A missing or malformed config is reported when the architecture is read from it.
  if (!config.ok() || !config->Has(kKey)) {
    return std::vector<std::string>(std::begin(kWeightsFiles), std::end(kWeightsFiles));
  }
  const std::string name = config->Text(kKey, "");
  const fs::path path = name;
  if (!name.ends_with(".safetensors") && !name.ends_with(".safetensors.index.json")) {
    config->Refuse(kKey, "it must name a safetensors file or an index of them");
  } else if (path.is_absolute() || std::find(path.begin(), path.end(), "..") != path.end()) {
    config->Refuse(kKey, "it must name a file inside the model's folder");
  }
  KVRELAY_RETURN_IF_ERROR(config->status());
  return std::vector<std::string>{name};
}

}  // namespace kvrelay
