#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/status/status.h>

#include <stop_token>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/kv/pinned_pages.h"
#include "common/kv/snapshot.h"

namespace kvrelay {

// A request for the KV of `tokens`, from `first_position` on, to be written to `pages`.
struct KvImport {
  std::string request_id;
  std::vector<Token> tokens;
  int first_position = 0;
  PinnedPages pages;
  std::stop_token stop;  // fires when nobody wants the result any more

  Provenance provenance;
  std::shared_ptr<const Embeddings> embeddings;
  // Whether the source may be sent the KV before `first_position`, which `pages` holds.
  bool offers_history = false;
  std::string traceparent;
  Tenant tenant = kNoTenant;
  int priority = 0;
  int granted_priority = 0;
};

struct ImportResult {
  absl::Status status;
  // Positions from `first_position` on that are verified and in place in every layer.
  // All that were asked for, unless `status` is a failure.
  int num_tokens = 0;
  int64_t size_bytes = 0;
  int64_t uploaded_bytes = 0;
  // This worker might have computed other bits: the source has other numerics, or the KV was
  // converted on its way. Such KV stays out of the prefix cache.
  bool has_other_numerics = false;
  Duration remote_queue{};
  Duration remote_compute{};
};

// Somewhere else that computes prompts.
class KvSource {
 public:
  using Done = absl::AnyInvocable<void(ImportResult)>;

  virtual ~KvSource() = default;

  // Uncached tokens from which a prompt is worth fetching.
  virtual int min_tokens() const = 0;

  // Whether an import may offer its history. If not, KV that tokens do not determine is never
  // continued there.
  virtual bool takes_history() const { return false; }

  // Called on the engine thread. If not, the engine computes the prompt and Fetch() is not called.
  virtual bool IsWorthFetching(const KvImport& /*import*/) { return true; }

  // Called on the engine thread, so it must not block. Calls `done` exactly once, on any thread,
  // within a bounded time, and writes nothing to the pages after that.
  virtual void Fetch(KvImport import, Done done) = 0;
};

}  // namespace kvrelay
