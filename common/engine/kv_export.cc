#include "common/engine/kv_export.h"

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/engine/validate.h"

namespace kvrelay {

class KvExport::ExportJob final : public Job {
 public:
  ExportJob(ExportRequest request, std::shared_ptr<Shared> shared)
      : shared_(std::move(shared)),
        urgency_(request.urgency),
        track_{.priority = urgency_.priority,
               .level = urgency_.level(),
               .tenant = request.owner.tenant,
               .request = request.owner.request,
               .tokens = std::move(request.tokens),
               .wants_logits = false,
               .num_branches = 0,
               .import_min = 1,
               .import_end = request.num_offered_tokens,
               .provenance = std::move(request.provenance),
               .embeddings = std::move(request.embeddings)} {}

  Urgency urgency() const override { return urgency_; }
  JobOwner owner() const override { return {track_.tenant, track_.request}; }

  void Start(JobId id, JobHost& host) override {
    host_ = &host;
    track_.job = id;
    host.scheduler().Add(track_);
  }

  void OnAdmitted(Sequence& track) override {
    const bool needs_history = track.state == SequenceState::kImporting;
    if (!needs_history) track.state = SequenceState::kExporting;
    admission_ = Clock::now();
    host_->totals().queue.Add(*admission_ - arrival_);
    host_->totals().num_prompt_tokens += std::ssize(track.tokens);
    host_->totals().num_cached_tokens += track.num_computed;
    shared_->Update([&](ExportProgress& progress) {
      const PinnedPages& pages = shared_->pages.emplace(host_->Lend(track.kv));
      progress.num_ready.assign(pages.store().geometry().num_layers, track.num_computed);
      progress.num_cached_tokens = track.num_computed;
      progress.needs_history = needs_history;
      shared_->resume = [this, host = host_, id = track.job] {
        host->PostTo(id, [this] { Resume(); });
      };
      progress.queue = *admission_ - arrival_;
    });
    if (track.num_missing() == 0) End(absl::OkStatus());
  }

  void OnLayerStored(int layer, int num_tokens) override {
    shared_->Update([&](ExportProgress& progress) {
      progress.num_ready[layer] = num_tokens;
      progress.compute = Clock::now() - *admission_;
    });
  }

  void OnCaughtUp(Sequence&, std::span<SampleResult>) override { End(absl::OkStatus()); }

  void Abort(absl::Status status) override {
    if (!has_ended()) End(std::move(status));
  }

  void Report() override {
    if (has_ended())
      shared_->Update([&](ExportProgress& progress) { progress.outcome = outcome_; });
  }

  bool has_ended() const override { return outcome_.has_value(); }
  bool is_queued() const override { return !admission_; }

 private:
  void Resume() {
    track_.state = SequenceState::kExporting;
    track_.is_publishable = false;  // it rests on the reader's word
    track_.Advance(track_.import_end - track_.num_computed);
    if (track_.num_missing() == 0) End(absl::OkStatus());
  }

  void End(absl::Status status) {
    host_->scheduler().Remove(track_);
    host_->totals().outcomes.Add(status);
    if (status.ok()) host_->totals().request.Add(Clock::now() - arrival_);
    outcome_ = std::move(status);
  }

  const std::shared_ptr<Shared> shared_;
  const TimePoint arrival_ = Clock::now();
  const Urgency urgency_;
  Sequence track_;
  JobHost* host_ = nullptr;
  std::optional<TimePoint> admission_;
  std::optional<absl::Status> outcome_;
};

absl::StatusOr<std::unique_ptr<KvExport>> KvExport::Start(Engine& engine, ExportRequest request) {
  const ModelInfo& model = engine.model_info();
  const int num_tokens = std::ssize(request.tokens);
  KVRELAY_RETURN_IF_ERROR(
      ValidateInputs(request.tokens, request.num_offered_tokens, request.embeddings.get(), model));
  KVRELAY_RETURN_IF_ERROR(ValidatePriority(request.urgency.priority));
  KVRELAY_RETURN_IF_ERROR(ValidatePriority(request.urgency.granted_priority));
  KVRELAY_RETURN_IF_ERROR(ValidateLength(num_tokens, engine.limits()));
  // Only what is truly derived may enter the prefix cache, whatever the reader says.
  Provenance& provenance = request.provenance;
  for (int i = 0; i < std::min(num_tokens, provenance.num_derived); ++i) {
    if (request.tokens[i] == kNoToken || provenance.positions.At(i) != i)
      provenance.num_derived = i;
  }
  if (!model.has_rope() && provenance.positions.At(num_tokens) > model.max_context) {
    return InvalidArgument("the positions pass the model's limit of ", model.max_context);
  }
  auto started = std::make_unique<KvExport>();
  KVRELAY_RETURN_IF_ERROR(
      engine.Submit(std::make_unique<ExportJob>(std::move(request), started->shared_),
                    started->cancel_.get_token()));
  return started;
}

void KvExport::Shared::Update(absl::FunctionRef<void(ExportProgress&)> change) {
  const std::lock_guard lock(mutex);
  change(progress);
  ++progress.revision;
  changed.notify_all();
}

void KvExport::Resume() {
  shared_->Update([](ExportProgress& progress) { progress.needs_history = false; });
  shared_->resume();
}

void KvExport::Cancel() {
  cancel_.request_stop();
  shared_->Update([](ExportProgress& progress) { progress.outcome = CallerCancelled(); });
}

ExportProgress KvExport::Await(int64_t seen, TimePoint deadline) const {
  std::unique_lock lock(shared_->mutex);
  shared_->changed.wait_until(lock, deadline, [&] { return shared_->progress.revision > seen; });
  return shared_->progress;
}

}  // namespace kvrelay
