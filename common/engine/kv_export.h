#pragma once

#include <absl/status/statusor.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <vector>

#include "common/base/clock.h"
#include "common/engine/engine.h"

namespace kvrelay {

struct ExportRequest {
  std::vector<Token> tokens;
  // The reader can supply the KV of this many of them, and must for those that are not derived.
  int num_offered_tokens = 0;
  Provenance provenance;
  std::shared_ptr<const Embeddings> embeddings;  // for the tokens after the offered ones
  JobOwner owner;
  Urgency urgency;
};

struct ExportProgress {
  // [num_layers] the tokens whose KV may be read. Empty until the prompt is admitted.
  std::vector<int> num_ready;
  int num_cached_tokens = 0;
  // The offered tokens after the cached ones are wanted: nothing is computed until Resume().
  bool needs_history = false;
  Duration queue{};
  Duration compute{};
  std::optional<absl::Status> outcome;
  int64_t revision = 0;  // counts the changes
};

// A prompt whose KV an engine computes, without logits, while one other thread reads it out.
// The engine never waits for the reader. Destroying this cancels the work and lets the pages go.
class KvExport {
 public:
  // Validates and queues the prompt, which may be empty.
  static absl::StatusOr<std::unique_ptr<KvExport>> Start(Engine& engine, ExportRequest request);
  ~KvExport() { Cancel(); }

  // Any thread. The outcome becomes CANCELLED at once, even in the middle of a step.
  void Cancel();

  // Says that the history has been written to pages().
  void Resume();

  // The progress so far. Waits, until `deadline` at most, for a revision later than `seen`.
  ExportProgress Await(int64_t seen, TimePoint deadline) const;

  // Valid once the progress shows that the prompt is admitted.
  const PinnedPages& pages() const { return *shared_->pages; }

 private:
  class ExportJob;
  struct Shared {
    std::mutex mutex;
    std::condition_variable changed;
    ExportProgress progress;
    std::optional<PinnedPages> pages;
    std::function<void()> resume;

    void Update(absl::FunctionRef<void(ExportProgress&)> change);
  };

  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::stop_source cancel_;
};

}  // namespace kvrelay
