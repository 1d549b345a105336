#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <stop_token>
#include <string>
#include <thread>

#include "common/base/task_queue.h"
#include "common/engine/engine.h"

namespace kvrelay {

// Publishes the changes to an engine's prefix cache over ZeroMQ, in the format of vLLM's KV events,
// which the routers of llm-d and Dynamo read. See docs/prefix-cache.md.
//
// Whenever a subscriber arrives, the stream clears the cache and stores all of it again. A
// subscriber that starts late or reconnects thus needs no replay.
class KvEventPublisher {
 public:
  // `engine` must outlive the result.
  static absl::StatusOr<std::unique_ptr<KvEventPublisher>> Start(const std::string& endpoint,
                                                                 std::string topic, Engine& engine);

 private:
  KvEventPublisher(std::string topic, Engine& engine);

  void Run(const std::stop_token& stop);
  bool HasNewSubscriber();
  void Publish(const std::vector<CacheEvent>& events);

  const std::string topic_;
  Engine& engine_;
  const std::unique_ptr<void, int (*)(void*)> context_;
  const std::unique_ptr<void, int (*)(void*)> socket_;
  // Carries events to `thread_`. The engine's sink may outlive the publisher.
  const std::shared_ptr<TaskQueue> batches_ = std::make_shared<TaskQueue>();
  uint64_t sequence_number_ = 0;
  std::jthread thread_;
};

}  // namespace kvrelay
