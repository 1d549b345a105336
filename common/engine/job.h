#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/status/status.h>

#include <cstdint>
#include <span>

#include "common/engine/limits.h"
#include "common/engine/scheduler.h"
#include "common/engine/totals.h"
#include "common/engine/urgency.h"
#include "common/kv/pinned_pages.h"
#include "kernels/sampler.h"

namespace kvrelay {

// What the engine offers its jobs. Engine thread only, except where it says otherwise.
class JobHost {
 public:
  virtual const EngineLimits& limits() const = 0;
  virtual Scheduler& scheduler() = 0;
  virtual EngineTotals& totals() = 0;
  virtual SessionKvCache& shelf() = 0;
  virtual PinnedPages Lend(std::shared_ptr<PageTable> pages) = 0;

  // Any thread. Runs `action` on the engine thread, unless the job has ended by then.
  virtual void PostTo(JobId job, absl::AnyInvocable<void()> action) = 0;

 protected:
  ~JobHost() = default;
};

// One request inside the engine. It owns its tracks and hears of their progress, always on the
// engine thread.
class Job {
 public:
  virtual ~Job() = default;

  // Its tracks have the same.
  virtual Urgency urgency() const { return {}; }
  virtual JobOwner owner() const { return {}; }

  // Adds the first track to the scheduler.
  virtual void Start(JobId id, JobHost& host) = 0;

  // The track has pages, for the first time or after preemption.
  virtual void OnAdmitted(Sequence& track) = 0;

  // In mid-step: `layer` now holds the KV of the track's first `num_tokens` tokens.
  virtual void OnLayerStored(int /*layer*/, int /*num_tokens*/) {}

  // The logits of the track's token at `index` are in `row`. Adds the draws to be made from them.
  virtual void AddDraws(const Sequence& /*track*/, int /*index*/, int /*row*/,
                        std::vector<SampleRequest>& /*draws*/) const {}

  // The most tokens that will be drawn for a track that lacks one. If that is over 1, several may
  // be in one step, each by a single draw and with a call of OnCaughtUp().
  virtual int NumTokensToCome(const Sequence& /*track*/) const { return 1; }

  // The token that was last drawn for one of its tracks had been drafted.
  virtual void OnDraftAccepted() {}

  // The results of the draws whose token was given.
  virtual void OnScored(Sequence& /*track*/, std::span<SampleResult> /*scores*/) {}

  // The KV has caught up with the tokens. `drawn` has a token for each of the track's other draws.
  virtual void OnCaughtUp(Sequence& track, std::span<SampleResult> drawn) = 0;

  // The track's `edit` has been applied to its KV and its provenance. It must leave the scheduler.
  virtual void OnEdited(Sequence& /*track*/) {}

  // Ends the job early, and takes its tracks from the scheduler. Does nothing once it has ended.
  virtual void Abort(absl::Status status) = 0;

  // After each step, once the engine's statistics show it: tells the caller what is new.
  virtual void Report() = 0;

  virtual bool has_ended() const = 0;
  // Whether it has yet to be admitted for the first time.
  virtual bool is_queued() const = 0;
};

}  // namespace kvrelay
