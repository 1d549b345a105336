#include "common/worker/kv_event_publisher.h"

#include <endian.h>
#include <zmq.h>

#include <chrono>
#include <nlohmann/json.hpp>
#include <utility>

#include "common/base/status.h"

namespace kvrelay {
namespace {

// vLLM's name for a worker's own pool, whatever device that is on.
constexpr char kPoolMedium[] = "GPU";
// A subscriber that is this many messages behind misses the next ones.
constexpr int kMaxQueuedMessages = 100'000;
constexpr std::chrono::milliseconds kSubscriberPollPeriod(100);

nlohmann::json EventToJson(const CacheEvent& event, int page_size) {
  if (event.kind == CacheEvent::kCleared) return {{"type", "AllBlocksCleared"}};
  if (event.kind == CacheEvent::kRemoved) {
    return {{"type", "BlockRemoved"}, {"block_hashes", event.keys}, {"medium", kPoolMedium}};
  }
  return {{"type", "BlockStored"},
          {"block_hashes", event.keys},
          {"parent_block_hash", event.parent ? nlohmann::json(*event.parent) : nlohmann::json()},
          {"token_ids", event.tokens},
          {"block_size", page_size},
          {"lora_id", nullptr},
          {"medium", kPoolMedium},
          {"lora_name", nullptr}};
}

}  // namespace

absl::StatusOr<std::unique_ptr<KvEventPublisher>> KvEventPublisher::Start(
    const std::string& endpoint, std::string topic, Engine& engine) {
  std::unique_ptr<KvEventPublisher> publisher(new KvEventPublisher(std::move(topic), engine));
  void* const socket = publisher->socket_.get();
  for (const auto& [option, value] :
       {std::pair(ZMQ_XPUB_VERBOSE, 1), {ZMQ_SNDHWM, kMaxQueuedMessages}, {ZMQ_LINGER, 0}}) {
    zmq_setsockopt(socket, option, &value, sizeof value);
  }
  const bool binds = endpoint.starts_with("tcp://*:") || endpoint.starts_with("ipc://");
  if ((binds ? zmq_bind : zmq_connect)(socket, endpoint.c_str()) != 0) {
    return Error(absl::StatusCode::kFailedPrecondition, "cannot ", binds ? "bind" : "connect to",
                 " --kv-events ", endpoint, ": ", zmq_strerror(zmq_errno()));
  }
  publisher->thread_ = std::jthread(std::bind_front(&KvEventPublisher::Run, publisher.get()));
  return publisher;
}

KvEventPublisher::KvEventPublisher(std::string topic, Engine& engine)
    : topic_(std::move(topic)),
      engine_(engine),
      context_(zmq_ctx_new(), zmq_ctx_term),
      socket_(zmq_socket(context_.get(), ZMQ_XPUB), zmq_close) {}

void KvEventPublisher::Run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    if (HasNewSubscriber()) {
      engine_.WatchCache([this, batches = batches_](std::vector<CacheEvent> events) {
        batches->Post([this, events = std::move(events)] { Publish(events); });
      });
    }
    if (batches_->WaitFor(kSubscriberPollPeriod)) batches_->RunAll();
  }
}

// An XPUB socket receives a message for each subscription, whose first byte is 1.
bool KvEventPublisher::HasNewSubscriber() {
  bool has_new = false;
  for (char first = 0; zmq_recv(socket_.get(), &first, 1, ZMQ_DONTWAIT) >= 0;)
    has_new |= first == 1;
  return has_new;
}

void KvEventPublisher::Publish(const std::vector<CacheEvent>& events) {
  nlohmann::json list = nlohmann::json::array();
  for (const CacheEvent& event : events) {
    list.push_back(EventToJson(event, engine_.limits().page_size));
  }
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::vector<uint8_t> batch =
      nlohmann::json::to_msgpack(nlohmann::json::array({now.count(), std::move(list), nullptr}));
  const uint64_t number = htobe64(sequence_number_++);
  zmq_send(socket_.get(), topic_.data(), topic_.size(), ZMQ_SNDMORE);
  zmq_send(socket_.get(), &number, sizeof number, ZMQ_SNDMORE);
  zmq_send(socket_.get(), batch.data(), batch.size(), 0);
}

}  // namespace kvrelay
