// How KV gets into the pool and out of it: from other workers, and to and from the lower tiers.
#include <algorithm>
#include <utility>

#include "common/engine/engine.h"
#include "common/engine/kv_source.h"
#include "common/engine/scheduler.h"
#include "common/kv/tiers/prefix_tiers.h"

namespace kvrelay {

int Engine::EstimateCachedTokens(std::span<const Token> tokens, CacheScope scope) const {
  const PrefixIndex& index = kv_.prefix_index();
  return std::max(index.EstimateHits(index.KeysOf(tokens, scope)) * limits_.page_size,
                  tiers_ ? tiers_->CountStored(tokens, scope) : 0);
}

// A wrong guess of the LongRoPE factors costs only a miss.
std::optional<int> Engine::CountStoredTokens(const Request& request) const {
  if (!tiers_) return std::nullopt;
  const std::vector<Token>& tokens = request.input.tokens;
  const auto* const exported = std::get_if<ExportTask>(&request.task);
  const bool has_long_factors = exported ? exported->provenance.has_long_factors
                                         : std::ssize(tokens) > limits_.original_context;
  return tiers_->CountStored(tokens, {request.tenant, has_long_factors});
}

void Engine::StartTransfers(const StepEvents& events) {
  for (const auto& [table, tokens, scope, num_stored_tokens] : events.saves) {
    tiers_->Save({Pin(table), tokens, scope, num_stored_tokens});
  }
  for (const RequestState* state : events.loads) StartLoad(*state);
  for (const RequestState* state : events.imports) StartImport(*state);
}

void Engine::StartLoad(const RequestState& state) {
  const Sequence& sequence = state.choices.front().sequence;
  tiers_->Load({Pin(sequence.table),
                {sequence.tokens.begin(), sequence.tokens.begin() + sequence.num_loadable()},
                {sequence.tenant, sequence.provenance.has_long_factors},
                sequence.num_computed,
                sequence.first_transferred_window_slot},
               [this, handle = state.handle()](int num_tokens) {
                 tasks_.Post([=, this] { scheduler_->FinishLoad(handle, num_tokens); });
               });
}

void Engine::StartImport(const RequestState& state) {
  const RequestHandle handle = state.handle();
  const Request& request = state.request;
  const Sequence& sequence = state.choices.front().sequence;
  KvSource& source = *request.input.source;
  const std::stop_source& stop = clients_.at(handle).stop_import = std::stop_source();
  const std::span<const Token> tokens = std::span(sequence.tokens).first(sequence.num_importable());
  const bool holds_history = sequence.table->HoldsWindow(
      geometry().window.FirstSlot(sequence.num_computed), sequence.num_computed);
  KvImport import{
      .request_id = request.id,
      .tokens = {tokens.begin(), tokens.end()},
      .first_position = sequence.num_computed,
      .pages = Pin(sequence.table),
      .stop = stop.get_token(),
      .provenance = sequence.provenance,
      .embeddings = sequence.embeddings,
      .offers_history = request.input.history && source.takes_history() && holds_history,
      .first_window_position = sequence.first_transferred_window_slot,
      .traceparent = request.traceparent,
      .tenant = request.tenant,
      .priority = std::max(sequence.priority, kMinPriority),
      .granted_priority = std::max(sequence.level, kMinPriority),
      .add_residuals = std::bind_front(&Engine::AddResiduals, this, handle),
      .await_residuals = [this, handle] { AwaitResiduals(handle); }};
  const int num_wanted = static_cast<int>(tokens.size()) - sequence.num_computed;
  source.Fetch(
      std::move(import), [this, handle, num_wanted, start = Clock::now()](ImportResult result) {
        const int num_left = num_wanted - result.num_tokens;
        const std::lock_guard lock(mutex_);
        num_coming_back_ += num_left;
        tasks_.Post(
            [this, handle, num_left, result = std::move(result), elapsed = Clock::now() - start] {
              scheduler_->FinishImport(handle, result, elapsed);
              num_taken_back_ += num_left;
            });
      });
}

void Engine::AwaitResiduals(RequestHandle handle) {
  std::promise<void> promise;
  const std::future<void> dropped = promise.get_future();
  tasks_.Post([this, handle, promise = std::move(promise)]() mutable {
    if (scheduler_->HasResiduals(handle)) clients_.at(handle).residuals_run = std::move(promise);
  });
  dropped.wait();
}

void Engine::WatchCache(CacheEventSink sink) {
  tasks_.Post([this, sink = std::move(sink)]() mutable {
    cache_event_sink_ = std::move(sink);
    kv_.RecordEvents();
  });
}

void Engine::SendCacheEvents() {
  std::vector<CacheEvent> events = kv_.TakeEvents();
  if (!events.empty()) cache_event_sink_(std::move(events));
}

}  // namespace kvrelay
