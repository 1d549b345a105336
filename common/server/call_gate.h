#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <atomic>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <utility>

#include "common/base/clock.h"
#include "common/base/tenant.h"

namespace kvrelay {

class AllowedOrigins;
class KeyFile;

// Who makes a call. The call counts as open until the last copy of this has gone.
struct Caller {
  Tenant tenant = kNoTenant;
  // How its requests rank against other tenants', from its key's `priority=N`. Lower goes first.
  int granted_priority = 0;
  std::string traceparent;  // empty, or valid
  std::string idempotency_key;
  TimePoint deadline = TimePoint::max();
  std::shared_ptr<const void> pass;
};

// Lets in the calls that have a key, over gRPC and HTTP alike, while the worker takes any.
// Thread-safe.
class CallGate {
 public:
  enum Audience {
    kClient,
    kWorker,
    kPeer,  // a worker that asks about our sessions, which it may for as long as we run
  };

  // A null file asks for no key, and null `origins` allow every web page. While `health` fails, so
  // do calls. It must not block.
  CallGate(const KeyFile* api_keys, const KeyFile* worker_keys,
           std::function<absl::Status()> health, const AllowedOrigins* origins = nullptr)
      : api_keys_(api_keys),
        worker_keys_(worker_keys),
        origins_(origins),
        health_(std::move(health)) {}

  // `header` gives the value for a name in lower case, or nothing.
  absl::StatusOr<Caller> Admit(Audience audience,
                               absl::FunctionRef<std::string(const char*)> header) const;

  // Fails for the Origin header of a web page that is not allowed.
  absl::Status CheckOrigin(const std::string& origin) const;

  // From now on, new calls get UNAVAILABLE.
  void Close() { is_closed_ = true; }
  bool is_closed() const { return is_closed_; }
  bool is_idle() const { return passes_.use_count() == 1; }

  // Tells the calls that wait for their callers to end with UNAVAILABLE.
  void CutOff() { cut_off_.request_stop(); }
  std::stop_token cut_off() const { return cut_off_.get_token(); }

 private:
  const KeyFile* const api_keys_;
  const KeyFile* const worker_keys_;
  const AllowedOrigins* const origins_;
  const std::function<absl::Status()> health_;
  const std::shared_ptr<const void> passes_ = std::make_shared<char>();
  std::atomic<bool> is_closed_ = false;
  std::stop_source cut_off_;
};

}  // namespace kvrelay
