// Finding a model on disk, or fetching it from the Hugging Face hub into the standard cache.
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>

namespace kvrelay {

struct HubOptions {
  // Reads HF_HUB_CACHE, HF_HOME, XDG_CACHE_HOME, HF_ENDPOINT, HF_HUB_OFFLINE, HF_TOKEN and the
  // token file as huggingface_hub does, and reports progress on standard error.
  static HubOptions FromEnvironment();

  // The folder that holds models--org--name.
  std::filesystem::path cache_dir;
  std::string endpoint = "https://huggingface.co";
  // Sent to the endpoint's scheme, host and port only.
  std::string token;
  // Uses the cache alone.
  bool offline = false;
  // A PEM file of certificate authorities to trust. Empty for the system's.
  std::string ca_bundle;

  std::chrono::milliseconds connect_timeout{10'000};
  // How long a request may go without receiving a byte.
  std::chrono::milliseconds stall_timeout{30'000};
  // Tries of one request in a row that bring nothing new. The delay between them doubles.
  int max_attempts = 4;
  std::chrono::milliseconds retry_delay{500};
  // How long to wait for another process that is fetching the same file but not advancing.
  std::chrono::milliseconds lock_timeout{600'000};

  // Gets a bar if it is a terminal, and occasional lines if not. Null for silence. Not owned.
  std::FILE* progress = nullptr;
};

// Returns an existing folder or file as it is. Otherwise `model` is a hub id, "org/name" or "name"
// with an optional "@revision", and the result is its snapshot folder in the cache, after
// downloading what is missing. A complete snapshot is used even if the hub is unreachable.
//
// Blocks. Any number of threads and processes, huggingface_hub's too, may share a cache.
absl::StatusOr<std::filesystem::path> ResolveModel(std::string_view model);
absl::StatusOr<std::filesystem::path> ResolveModel(std::string_view model,
                                                   const HubOptions& options);

}  // namespace kvrelay
