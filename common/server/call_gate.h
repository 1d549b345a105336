#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>

#include "common/base/caller.h"

namespace kvrelay {

class AllowedOrigins;
class KeyFile;

// The key in a call's "authorization: Bearer" header, or else in its "x-api-key". `header` is as
// for CallGate::Admit().
std::optional<std::string> PresentedKey(absl::FunctionRef<std::string(const char*)> header);

// Gives `caller` the value of its idempotency-key header, if that is valid.
absl::Status SetIdempotencyKey(std::string key, Caller& caller);

// Authenticates every call, over gRPC and HTTP alike, and refuses calls while the worker is
// unhealthy or draining. Thread-safe.
class CallGate {
 public:
  enum Audience {
    kClient,
    kWorker,
    kPeer,  // A decode worker that asks about our sessions. It is admitted even during a drain.
  };

  // With a null key file, that audience needs no key. Null `origins` allow every web page. While
  // `health` returns an error, calls fail with it; it must not block.
  CallGate(const KeyFile* api_keys, const KeyFile* worker_keys,
           std::function<absl::Status()> health, const AllowedOrigins* origins = nullptr)
      : api_keys_(api_keys),
        worker_keys_(worker_keys),
        origins_(origins),
        health_(std::move(health)) {}

  // Admits or refuses a call. `header` returns the value for a lower-case name, or an empty string.
  absl::StatusOr<Caller> Admit(Audience audience,
                               absl::FunctionRef<std::string(const char*)> header) const;

  // Fails for the Origin header of a web page that is not allowed.
  absl::Status CheckOrigin(const std::string& origin) const;

  // Notes that the gate will close soon. It still admits calls.
  void AnnounceClosing() { is_closing_ = true; }
  bool is_closing() const { return is_closing_; }

  // Refuses new calls with UNAVAILABLE from now on.
  void Close() { is_closed_ = true; }
  bool is_closed() const { return is_closed_; }
  bool is_idle() const { return passes_.use_count() == 1; }

  // Makes calls that are waiting for their callers end with UNAVAILABLE.
  void CutOff() { cut_off_.request_stop(); }
  std::stop_token cut_off() const { return cut_off_.get_token(); }

 private:
  const KeyFile* const api_keys_;
  const KeyFile* const worker_keys_;
  const AllowedOrigins* const origins_;
  const std::function<absl::Status()> health_;
  const std::shared_ptr<const void> passes_ = std::make_shared<char>();
  std::atomic<bool> is_closing_ = false;
  std::atomic<bool> is_closed_ = false;
  std::stop_source cut_off_;
};

}  // namespace kvrelay
