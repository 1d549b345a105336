#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace kvrelay {

// The one of `names` that was probably meant by `word`, which is none of them. It is a few typing
// errors away, or else the only one that starts or ends as `word` does, less its dashes.
std::optional<std::string> NearestName(std::string_view word, std::span<const std::string> names);

}  // namespace kvrelay
