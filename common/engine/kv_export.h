#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/engine/engine.h"

namespace kvrelay {

struct ExportRequest {
  std::vector<Token> tokens;
  // The reader can supply the KV of this many leading tokens. It must for those that are not
  // derived.
  int num_offered_tokens = 0;
  Provenance provenance;
  std::shared_ptr<const Embeddings> embeddings;  // Only for tokens after the offered ones.
  Tenant tenant = kNoTenant;
  std::string request_id;
  Urgency urgency;
  // As in ExportTask.
  LayerRange layers;
  int max_step_tokens = 0;
  int first_kept_slot = 0;
};

struct ExportProgress {
  // For each layer, how many tokens have KV that may be read. Empty until the prompt is admitted.
  std::vector<int> num_ready;
  int num_cached_tokens = 0;
  // The reader must write the offered tokens that are not cached. Nothing is computed until it has
  // called Resume().
  bool needs_history = false;
  // For a request without the last layer: those of the tokens computed since the last Await().
  Residuals residuals;
  Duration queue{};
  Duration compute{};
  std::optional<absl::Status> outcome;
  int64_t revision = 0;  // Counts the changes.
};

// A prompt whose KV an engine computes, without logits, while one other thread reads it out.
// The engine never waits for the reader. Destroying this cancels the work and releases the pages.
class KvExport {
 public:
  // Validates and queues the prompt, which may be empty.
  static absl::StatusOr<std::unique_ptr<KvExport>> Start(Engine& engine, ExportRequest request);
  ~KvExport() { Cancel(); }

  // Thread-safe. The outcome becomes CANCELLED at once, even in the middle of a step.
  void Cancel();

  // Says that the history has been written to pages().
  void Resume();

  // For a request without the first layer: the tokens to run next.
  void AddResiduals(Residuals residuals) { engine_.AddResiduals(handle_, std::move(residuals)); }

  // Returns the progress so far. It first waits for a revision later than `seen`, or for
  // `deadline`.
  ExportProgress Await(int64_t seen, TimePoint deadline);

  // Valid once the progress shows that the prompt is admitted.
  const PinnedPages& pages() const { return *shared_->pages; }

 private:
  // The engine's sinks share this, since they may outlive the export.
  struct Shared {
    std::mutex mutex;
    std::condition_variable changed;
    ExportProgress progress;
    std::shared_ptr<PinnedPages> pages;
    TimePoint admission;

    void Change(absl::FunctionRef<void()> change);
    void TakeUpdate(const RequestUpdate& update);
    void TakeLayer(int layer, int num_tokens);
  };

  explicit KvExport(Engine& engine) : engine_(engine) {}

  Engine& engine_;
  RequestHandle handle_ = 0;
  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::stop_source cancel_;
};

}  // namespace kvrelay
