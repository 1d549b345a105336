#include "common/transfer/worker_load.h"

namespace kvrelay {

v1::WorkerLoad LoadOf(const Engine& engine) {
  const EngineStats stats = engine.stats();
  v1::WorkerLoad load;
  load.set_running_requests(stats.num_running);
  load.set_waiting_requests(stats.num_queued);
  load.set_queued_tokens(stats.num_queued_tokens);
  load.set_uptime_seconds(ToSeconds(Clock::now() - stats.totals.start));
  // Without the step that is running, a worker in a long step would seem idle.
  load.set_busy_seconds(stats.totals.step.sum + ToSeconds(engine.time_in_step()));
  load.set_free_pages(stats.pages.num_free);
  load.set_cached_pages(stats.pages.num_cached);
  load.set_in_use_pages(stats.pages.num_in_use);
  load.set_shared_pages(stats.pages.num_shared);
  return load;
}

}  // namespace kvrelay
