#include "common/server/call_gate.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <optional>

#include "common/base/refusals.h"
#include "common/base/traceparent.h"
#include "common/server/key_file.h"
#include "common/server/origins.h"

namespace kvrelay {
namespace {

absl::StatusOr<KeyGrant> Authenticate(const KeyFile& keys, const std::optional<std::string>& key,
                                      std::string_view kind) {
  if (!key) {
    return Error(absl::StatusCode::kUnauthenticated, "this call needs ", kind,
                 ", as the header \"authorization: Bearer KEY\"");
  }
  if (const std::optional<KeyGrant> grant = keys.Find(*key)) return *grant;
  return Error(absl::StatusCode::kUnauthenticated, "the key is not ", kind, " of this worker");
}

}  // namespace

std::optional<std::string> PresentedKey(absl::FunctionRef<std::string(const char*)> header) {
  if (std::optional<std::string> key = BearerKey(header("authorization"))) return key;
  std::string key = header("x-api-key");
  if (key.empty()) return std::nullopt;
  return key;
}

absl::Status SetIdempotencyKey(std::string key, Caller& caller) {
  constexpr size_t kMaxKeyBytes = 64;
  if (key.size() > kMaxKeyBytes || !std::ranges::all_of(key, absl::ascii_isprint)) {
    return InvalidArgument("an idempotency-key must be at most ", kMaxKeyBytes,
                           " printable ASCII characters");
  }
  caller.idempotency_key = std::move(key);
  return absl::OkStatus();
}

absl::StatusOr<Caller> CallGate::Admit(Audience audience,
                                       absl::FunctionRef<std::string(const char*)> header) const {
  Caller caller{.traceparent = ValidTraceparent(header(kTraceparent))};
  const std::optional<std::string> key = PresentedKey(header);
  if (audience == kClient && api_keys_) {
    KVRELAY_ASSIGN_OR_RETURN(const KeyGrant grant, Authenticate(*api_keys_, key, "an API key"));
    caller.tenant = grant.owner;
    caller.granted_priority = grant.priority;
  } else if (audience != kClient && worker_keys_) {
    KVRELAY_RETURN_IF_ERROR(
        Authenticate(*worker_keys_, key, "a worker key (--worker-key-file)").status());
    // The files are reloaded, so a key may have come to be in both since the check at start-up.
    if (api_keys_ && api_keys_->Find(*key)) {
      return Error(absl::StatusCode::kUnauthenticated,
                   "the key is an API key too, so it is not a worker key of this worker");
    }
  }
  // The call is counted before the checks, so whoever finds the gate closed and idle has missed
  // none.
  caller.pass = passes_;
  if (audience == kPeer) return caller;
  if (is_closed_) return ShuttingDown();
  KVRELAY_RETURN_IF_ERROR(health_());
  return caller;
}

absl::Status CallGate::CheckOrigin(const std::string& origin) const {
  return origins_ ? origins_->CheckOrigin(origin) : absl::OkStatus();
}

}  // namespace kvrelay
