// Finding a model on disk, or fetching it from the Hugging Face hub into the standard cache.
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace kvrelay {

namespace gguf {
struct Header;
}

struct HubOptions {
  // Reads the HF_ variables and the token file as huggingface_hub does. Progress goes to standard
  // error.
  static HubOptions FromEnvironment();

  // The folder that holds models--org--name.
  std::filesystem::path cache_dir;
  std::string endpoint = "https://huggingface.co";
  // Sent to the endpoint's scheme, host and port only.
  std::string token;
  // Set if HF_HUB_DISABLE_IMPLICIT_TOKEN is why there is no token, so that errors can say so.
  bool is_token_withheld = false;
  // If set, only the cache is used.
  bool offline = false;
  // A PEM file of certificate authorities to trust. Empty for the system's.
  std::string ca_bundle;

  std::chrono::milliseconds connect_timeout{10'000};
  // How long a request may go without receiving a byte.
  std::chrono::milliseconds stall_timeout{30'000};
  // How many times in a row a request may fail without progress. The delay between tries doubles.
  int max_attempts = 4;
  std::chrono::milliseconds retry_delay{500};
  // The same limit for a server that answers 408, 429 or 5xx. The delays start at twice
  // `retry_delay`, unless the server says how long to wait.
  int max_busy_attempts = 6;
  // How long to wait for another process that is fetching the same file but not advancing.
  std::chrono::milliseconds lock_timeout{600'000};

  // Optional. Called with the snapshot's folder once it has everything but the weights. An error
  // ends the download.
  std::function<absl::Status(const std::filesystem::path& folder)> check_before_weights;
  // The same for a GGUF model, with the name of its first file and the headers of all.
  std::function<absl::Status(const std::string& name, const gguf::Header&)> check_gguf_header;

  // Where progress is shown: as a bar on a terminal, and otherwise as occasional lines. May be
  // null. Not owned.
  std::FILE* progress = nullptr;
};

// Returns an existing folder or file as it is. Otherwise `model` is a hub id, "org/name" or "name"
// with an optional "@revision", and the result is its snapshot folder in the cache, after
// downloading what is missing. With a tag, as in "org/name:Q4_K_M", the result is that GGUF file in
// the snapshot. A complete snapshot is used even if the hub is unreachable.
//
// Blocks. Any number of threads and processes, huggingface_hub's too, may share a cache.
absl::StatusOr<std::filesystem::path> ResolveModel(std::string_view model,
                                                   const HubOptions& options);

}  // namespace kvrelay
