#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/base/work_queue.h"
#include "common/engine/kv_source.h"
#include "common/net/peer_set.h"
#include "common/transfer/receiver.h"
#include "common/worker/worker.h"
#include "decode_service/routing/prefill_estimate.h"

namespace kvrelay {

struct RemotePrefillOptions {
  std::vector<Address> workers;
  int min_tokens = 8;
  Duration queue_timeout = std::chrono::seconds(120);
  std::optional<DType> wire_dtype;  // as in ReceiverOptions
  bool uploads_history = true;
  // Every hand-off's transport passes through this, if it is set. Tests inject faults with it.
  std::function<std::unique_ptr<ReceivingTransport>(std::unique_ptr<ReceivingTransport>)> wrap;
};

// --wire-dtype. It keeps a reference to `target`, which "auto" empties.
Flag WireDTypeFlag(std::optional<DType>& target);

// Fetches prompts' KV from the prefill worker that has the least to compute until it could send it.
// If a hand-off breaks, another worker is asked for the rest; what is then left, the engine
// computes.
class RemotePrefill final : public KvSource {
 public:
  RemotePrefill(const RemotePrefillOptions& options, const RoleContext& context);
  // Waits for the transfers in flight.
  ~RemotePrefill() override;

  int min_tokens() const override { return options_.min_tokens; }
  bool takes_history() const override { return options_.uploads_history; }
  bool IsWorthFetching(const KvImport& import) override;
  void Fetch(KvImport import, Done done) override;

  void AddMetrics(MetricsPage& page) const;

 private:
  struct Peer {
    PrefillEstimate estimate;
    std::string boot_id;
  };
  struct Choice {
    PeerSet::Member member;
    std::shared_ptr<Peer> peer;
  };

  ImportResult Transfer(KvImport& import);
  // Nothing if no worker is worth asking.
  std::optional<ImportResult> HandOff(const KvImport& import, std::vector<std::string>& tried);
  // These need the lock.
  std::optional<Choice> Choose(const PrefixHashes& prompt, int num_tokens,
                               std::span<const std::string> tried);
  void Learn(const Choice& choice, const ReceiveResult& result, Duration elapsed);

  const RemotePrefillOptions options_;
  const ReceiverOptions receiver_options_;
  const Engine& engine_;
  PeerSet workers_;
  std::atomic<int64_t> num_retries_ = 0;
  std::atomic<int64_t> num_kept_here_ = 0;
  std::mutex mutex_;                                    // guards the peers
  std::map<std::string, std::shared_ptr<Peer>> peers_;  // by address
  WorkQueue transfers_;  // last, since its tasks use all of the above
};

}  // namespace kvrelay
