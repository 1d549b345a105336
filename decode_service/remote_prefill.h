#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/base/work_queue.h"
#include "common/engine/kv_source.h"
#include "common/rpc/address.h"
#include "common/transfer/receiver.h"
#include "common/worker/worker.h"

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

// Fetches prompts' KV from prefill workers: from the reachable one that has the fewest of our
// tokens in flight. A hand-off is tried once; what it leaves undone, the engine computes.
class RemotePrefill final : public KvSource {
 public:
  RemotePrefill(const RemotePrefillOptions& options, const RoleContext& context);
  // Waits for the transfers in flight.
  ~RemotePrefill() override;

  int min_tokens() const override { return options_.min_tokens; }
  bool takes_history() const override { return options_.uploads_history; }
  void Fetch(KvImport import, Done done) override;

 private:
  struct Peer;
  struct Claimed {
    Peer* peer;
    std::shared_ptr<grpc::Channel> channel;
  };

  ImportResult Transfer(const KvImport& import);
  Claimed Claim(int num_tokens);
  void Release(Peer& peer, int num_tokens, const ReceiveResult& result);
  // After a failure: for a while, the peer is chosen only if there is no other.
  void SetAside(Peer& peer, Duration wasted);

  const RemotePrefillOptions options_;
  const ReceiverOptions receiver_options_;
  const Fingerprint& fingerprint_;
  const std::string& numerics_id_;
  std::mutex mutex_;  // guards the peers' mutable fields
  std::vector<Peer> peers_;
  WorkQueue transfers_;  // last, since its tasks use all of the above
};

}  // namespace kvrelay
