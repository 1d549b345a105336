// The operations for which another thread waits.
#include <future>
#include <utility>

#include "common/base/check.h"
#include "common/base/status.h"
#include "common/engine/engine.h"
#include "common/engine/validate.h"
#include "common/runtime/runner.h"

namespace kvrelay {

void Engine::RunBetweenSteps(absl::FunctionRef<void()> operation) {
  std::promise<void> promise;
  const std::future<void> done = promise.get_future();
  tasks_.Post([operation, promise = std::move(promise)]() mutable {
    operation();
    promise.set_value();
  });
  done.wait();
}

absl::StatusOr<RequestUpdate> Engine::SubmitAndWait(Request request, std::stop_token cancel) {
  std::promise<RequestUpdate> promise;
  std::future<RequestUpdate> future = promise.get_future();
  auto sink = [promise = std::move(promise)](const RequestUpdate& update) mutable {
    if (update.outcome) promise.set_value(update);
  };
  KVRELAY_RETURN_IF_ERROR(Submit(std::move(request), std::move(sink), std::move(cancel)).status());
  RequestUpdate last = future.get();
  KVRELAY_RETURN_IF_ERROR(*last.outcome);
  return last;
}

absl::StatusOr<RequestUpdate> Engine::Execute(Request request, std::stop_token cancel) {
  KVRELAY_CHECK(!request.generate());
  KVRELAY_RETURN_IF_ERROR(ValidateRequest(request, limits_, model_info_));
  return SubmitAndWait(std::move(request), std::move(cancel));
}

absl::StatusOr<PinnedPages> Engine::ReservePages(int num_pages, std::stop_token cancel,
                                                 Urgency urgency, Tenant tenant,
                                                 int first_kept_slot) {
  Request request{
      .tenant = tenant, .urgency = urgency, .task = ReserveTask{num_pages, first_kept_slot}};
  KVRELAY_ASSIGN_OR_RETURN(const RequestUpdate last,
                           SubmitAndWait(std::move(request), std::move(cancel)));
  return std::move(*last.pages);
}

KeptSequence Engine::KeepKv(Snapshot snapshot, const PinnedPages& pages,
                            std::span<const int> indices) {
  KeptSequence kept{std::move(snapshot)};
  RunBetweenSteps([&] {
    const PinnedPages& selected = kept.pages.emplace(pages.Select(indices, kept.snapshot.size()));
    kept.snapshot.kv = kv_.Keep(selected.Fork(), kept.snapshot.provenance);
  });
  return kept;
}

KvHandle Engine::ForkKv(const SessionKv& kv, int num_slots, const Provenance& provenance) {
  KvHandle fork;
  RunBetweenSteps([&] { fork = kv_.Fork(kv, num_slots, provenance); });
  return fork;
}

void Engine::AttachSwapped(SessionKv& kv, std::shared_ptr<const SwappedKv> swapped) {
  RunBetweenSteps([&] { kv.set_swapped(std::move(swapped)); });
}

void Engine::DemoteKv(const KvHandle& kv) {
  // A task that never runs outlives the KvManager, so it must not own the handle.
  tasks_.Post([this, weak = std::weak_ptr(kv)] {
    if (const KvHandle held = weak.lock()) kv_.Demote(*held);
  });
}

std::vector<KvLocation> Engine::LocateKv(std::span<const KvHandle> handles) {
  std::vector<KvLocation> locations;
  if (handles.empty()) return locations;  // There is no need to wait for the running step.
  RunBetweenSteps([&] {
    for (const KvHandle& kv : handles) locations.push_back(kv ? kv->Locate() : KvLocation{});
  });
  return locations;
}

std::vector<float> Engine::Embed(std::span<const Token> tokens) {
  std::vector<float> embeddings;
  RunBetweenSteps([&] { embeddings = runner_->Embed(tokens); });
  return embeddings;
}

void Engine::AwaitStep() {
  RunBetweenSteps([] {});
}

}  // namespace kvrelay
