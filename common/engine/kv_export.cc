#include "common/engine/kv_export.h"

#include <utility>

#include "common/base/refusals.h"
#include "common/base/status.h"
#include "common/engine/validate.h"

namespace kvrelay {

absl::StatusOr<std::unique_ptr<KvExport>> KvExport::Start(Engine& engine, ExportRequest request) {
  const ModelInfo& model = engine.model_info();
  const int num_tokens = std::ssize(request.tokens);
  KVRELAY_RETURN_IF_ERROR(
      ValidateInputs(request.tokens, request.num_offered_tokens, request.embeddings.get(), model));
  KVRELAY_RETURN_IF_ERROR(ValidatePriority(request.urgency.priority));
  KVRELAY_RETURN_IF_ERROR(ValidatePriority(request.urgency.granted_priority));
  KVRELAY_RETURN_IF_ERROR(ValidateLength(
      num_tokens, engine.limits().KeepingWindowFrom(request.first_kept_slot, num_tokens)));
  // Only what is truly derived may enter the prefix cache, whatever the reader says.
  request.provenance.LimitTo(request.tokens);
  if (!model.has_rope() && request.provenance.positions.At(num_tokens) > model.max_context) {
    return InvalidArgument("the positions pass the model's limit of ", model.max_context);
  }

  std::unique_ptr<KvExport> started(new KvExport(engine));
  const std::shared_ptr<Shared>& shared = started->shared_;
  Request work{
      .id = std::move(request.request_id),
      .tenant = request.tenant,
      .urgency = request.urgency,
      .input = {std::move(request.tokens), std::move(request.embeddings)},
      .task = ExportTask{request.num_offered_tokens, std::move(request.provenance), request.layers,
                         request.max_step_tokens, request.first_kept_slot}};
  auto sink = [shared](const RequestUpdate& update) { shared->TakeUpdate(update); };
  auto layer_sink = [shared](int layer, int num_ready) { shared->TakeLayer(layer, num_ready); };
  KVRELAY_ASSIGN_OR_RETURN(started->handle_,
                           engine.Submit(std::move(work), std::move(sink),
                                         started->cancel_.get_token(), std::move(layer_sink)));
  return started;
}

void KvExport::Shared::Change(absl::FunctionRef<void()> change) {
  const std::lock_guard lock(mutex);
  change();
  ++progress.revision;
  changed.notify_all();
}

void KvExport::Shared::TakeUpdate(const RequestUpdate& update) {
  Change([&] {
    if (update.outcome) progress.outcome = update.outcome;
    if (!update.residuals.empty()) progress.residuals.Append(update.residuals);
    if (!update.pages) return;
    pages = update.pages;
    admission = Clock::now();
    progress.num_cached_tokens = update.usage.num_cached_tokens;
    progress.num_ready.assign(pages->store().geometry().num_layers, progress.num_cached_tokens);
    progress.needs_history = update.needs_history;
    progress.queue = update.timing.queue;
  });
}

void KvExport::Shared::TakeLayer(int layer, int num_tokens) {
  Change([&] {
    progress.num_ready[layer] = num_tokens;
    progress.compute = Clock::now() - admission;
  });
}

void KvExport::Resume() {
  shared_->Change([this] { shared_->progress.needs_history = false; });
  engine_.ResumeExport(handle_);
}

void KvExport::Cancel() {
  cancel_.request_stop();
  shared_->Change([this] { shared_->progress.outcome = CallerCancelled(); });
}

ExportProgress KvExport::Await(int64_t seen, TimePoint deadline) {
  std::unique_lock lock(shared_->mutex);
  shared_->changed.wait_until(lock, deadline, [&] { return shared_->progress.revision > seen; });
  Residuals residuals = std::exchange(shared_->progress.residuals, {});
  ExportProgress progress = shared_->progress;
  progress.residuals = std::move(residuals);
  return progress;
}

}  // namespace kvrelay
