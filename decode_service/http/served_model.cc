#include "decode_service/http/served_model.h"

#include <string_view>

#include "common/base/status.h"

namespace kvrelay::http {
namespace {

// A folder is the same with a slash at its end, and a hub id with its default revision.
std::string_view PlainName(std::string_view model) {
  constexpr std::string_view kDefaultRevision = "@main";
  if (model.ends_with(kDefaultRevision)) model.remove_suffix(kDefaultRevision.size());
  while (model.ends_with('/')) model.remove_suffix(1);
  return model;
}

}  // namespace

// A request for "org/name" takes any revision, and one for "org/name@REVISION" only that one.
absl::Status ServedModel::Check(const std::string& asked) const {
  const std::string_view served = PlainName(name);
  if (asked.empty() || PlainName(asked) == served || asked == served.substr(0, served.find('@'))) {
    return absl::OkStatus();
  }
  return Error(absl::StatusCode::kNotFound, "model \"", asked,
               "\" is not served here; this worker has \"", name, "\" (--served-model-name)");
}

}  // namespace kvrelay::http
