#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/status/status.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/base/tenant.h"
#include "common/base/token.h"
#include "common/kv/pinned_pages.h"
#include "common/kv/snapshot.h"
#include "common/runtime/residuals.h"

namespace kvrelay {

// A request for the KV of `tokens`, from `first_position` on, to be written to `pages`.
struct KvImport {
  std::string request_id;
  std::vector<Token> tokens;
  int first_position = 0;
  PinnedPages pages;
  std::stop_token stop;  // Fires when nobody wants the result any more.

  Provenance provenance;
  std::shared_ptr<const Embeddings> embeddings;
  // Whether the source may be sent the KV before `first_position`, which `pages` holds.
  bool offers_history = false;
  // The layers with a sliding window have pages only from this position on. If it is after
  // `first_position`, the source must bring all of the tokens or none.
  int first_window_position = 0;
  std::string traceparent;
  Tenant tenant = kNoTenant;
  int priority = 0;
  int granted_priority = 0;

  // A source may leave the later layers to this worker's engine. It then passes the residuals of
  // consecutive tokens to `add_residuals`, each once their earlier layers and all tokens before the
  // first are in place. `await_residuals` returns when the engine has run them all, or has dropped
  // the request. The source must call it before it writes those layers again, or is done.
  std::function<void(Residuals)> add_residuals;
  std::function<void()> await_residuals;

  bool skips_window_pages() const { return first_window_position > first_position; }
};

struct ImportResult {
  absl::Status status;
  // How many positions from `first_position` on are verified and in place in every layer. The
  // engine computes the rest.
  int num_tokens = 0;
  int64_t size_bytes = 0;
  int64_t uploaded_bytes = 0;
  // This worker might have computed other bits: the source has other numerics, or the KV was
  // converted on its way. Such KV stays out of the prefix cache.
  bool has_other_numerics = false;
  Duration remote_queue{};
  Duration remote_compute{};  // In a shared prompt, it includes the engine's own part.
  // Whether the source found it quicker to leave the whole prompt to the engine, and asked nobody.
  bool is_declined = false;
};

// Another worker, or a pool of them, that computes prompts for this one.
class KvSource {
 public:
  using Done = absl::AnyInvocable<void(ImportResult)>;

  virtual ~KvSource() = default;

  // A prompt with fewer uncached tokens than this is computed locally.
  virtual int min_tokens() const = 0;

  // Whether an import may offer its history. If not, a prompt whose history cannot be computed from
  // its tokens is never fetched.
  virtual bool takes_history() const { return false; }

  // Called on the engine thread, so it must not block. Calls `done` exactly once, on any thread,
  // without waiting for a peer beyond a deadline, and writes nothing to the pages after that.
  virtual void Fetch(KvImport import, Done done) = 0;
};

}  // namespace kvrelay
