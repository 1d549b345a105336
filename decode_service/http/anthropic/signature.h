// A thinking block has a signature, which clients send back unread. Ours proves nothing. It only
// carries reasoning that the caller has asked not to see, so that the next turn's prompt has it.
#pragma once

#include <absl/strings/escaping.h>

#include <string>
#include <string_view>

#include "common/base/status.h"
#include "common/base/utf8.h"

namespace kvrelay::http::anthropic {

// It also keeps a signature from being empty, for which some clients drop the block.
inline constexpr std::string_view kSignaturePrefix = "kvrelay:";

inline std::string MakeSignature(const std::string& omitted_reasoning) {
  return Cat(kSignaturePrefix, absl::Base64Escape(omitted_reasoning));
}

// Empty if the signature is another server's.
inline std::string OmittedReasoningOf(const std::string& signature) {
  std::string reasoning;
  const bool is_ours = signature.starts_with(kSignaturePrefix) &&
                       absl::Base64Unescape(signature.substr(kSignaturePrefix.size()), &reasoning);
  return is_ours ? ToValidUtf8(reasoning) : "";
}

}  // namespace kvrelay::http::anthropic
