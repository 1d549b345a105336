#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include "common/base/file.h"
#include "common/base/user_folders.h"
#include "common/hub/hub.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

bool IsTrue(const std::string& value) {
  const std::string word = absl::AsciiStrToLower(value);
  return word == "1" || word == "on" || word == "yes" || word == "true";
}

std::string ReadToken(const fs::path& hf_home) {
  std::string token = Variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) {
    token = ReadTextFile(PathVariable({"HF_TOKEN_PATH"}, hf_home / "token")).value_or("");
  }
  absl::StripAsciiWhitespace(&token);
  return token;
}

}  // namespace

HubOptions HubOptions::FromEnvironment() {
  const fs::path hf_home = PathVariable({"HF_HOME"}, UserCacheFolder() / "huggingface");

  HubOptions options;
  options.cache_dir = PathVariable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hf_home / "hub");
  if (const std::string url = Variable({"HF_ENDPOINT"}); !url.empty()) options.endpoint = url;
  // As in huggingface_hub, this holds back HF_TOKEN as well as the token file.
  options.is_token_withheld = IsTrue(Variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}));
  if (!options.is_token_withheld) options.token = ReadToken(hf_home);
  options.offline = IsTrue(Variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  options.ca_bundle = Variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  if (int seconds = 0;
      absl::SimpleAtoi(Variable({"HF_HUB_DOWNLOAD_TIMEOUT"}), &seconds) && seconds > 0) {
    options.stall_timeout = std::chrono::seconds(seconds);
  }
  if (!IsTrue(Variable({"HF_HUB_DISABLE_PROGRESS_BARS"}))) options.progress = stderr;
  return options;
}

}  // namespace kvrelay
