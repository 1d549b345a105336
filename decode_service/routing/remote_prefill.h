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
  int min_tokens = 8;  // A prompt with fewer uncached tokens is computed here.
  Duration queue_timeout = std::chrono::seconds(120);
  std::optional<DType> wire_dtype;  // See ReceiverOptions.
  bool uploads_history = true;
  // Every hand-off's transport passes through this, if it is set. Tests inject faults with it.
  std::function<std::unique_ptr<ReceivingTransport>(std::unique_ptr<ReceivingTransport>)> wrap;
};

// Returns the flag --wire-dtype, which keeps a reference to `target`. "auto" sets it to nullopt.
Flag WireDTypeFlag(std::optional<DType>& target);

// Decides where a prompt is computed, and fetches its KV from the prefill worker that has the
// fewest tokens to compute. If a hand-off breaks, it asks another worker for the rest. The engine
// computes whatever is still missing after that.
class RemotePrefill final : public KvSource {
 public:
  RemotePrefill(const RemotePrefillOptions& options, const RoleContext& context);
  // Waits for the transfers in flight.
  ~RemotePrefill() override;

  int min_tokens() const override { return options_.min_tokens; }
  bool takes_history() const override { return options_.uploads_history; }
  void Fetch(KvImport import, Done done) override;

  void AddMetrics(MetricsPage& page) const;

 private:
  struct Peer {
    PrefillEstimate estimate;
    std::string boot_id;
  };
  struct Candidate {
    PeerSet::Member member;
    std::shared_ptr<Peer> peer;
  };

  bool IsWorthFetching(const KvImport& import);
  // Runs hand-offs until the KV is complete, or no worker is left to try.
  ImportResult Transfer(KvImport& import);
  // Runs one hand-off, and adds its worker to `tried`. Returns nullopt if none is worth asking.
  std::optional<ImportResult> HandOff(const KvImport& import, std::vector<std::string>& tried);
  // These two need the lock.
  std::optional<Candidate> Choose(const PrefixHashes& prompt, int num_tokens,
                                  std::span<const std::string> tried);
  void Learn(const Candidate& candidate, const ReceiveResult& result, Duration elapsed);

  const RemotePrefillOptions options_;
  const ReceiverOptions receiver_options_;
  const Engine& engine_;
  PeerSet workers_;
  std::atomic<int64_t> num_handoffs_ = 0;
  std::atomic<int64_t> num_retries_ = 0;
  std::atomic<int64_t> num_kept_here_ = 0;
  std::mutex mutex_;                                    // Guards `peers_` and what they point to.
  std::map<std::string, std::shared_ptr<Peer>> peers_;  // By address.
  WorkQueue transfers_;  // Last, since its tasks use all of the above.
};

}  // namespace kvrelay
