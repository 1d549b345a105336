#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/net/peer_set.h"
#include "common/transfer/receiver.h"
#include "common/worker/worker.h"
#include "decode_service/routing/booking.h"
#include "decode_service/routing/plan/prompt_plan.h"
#include "decode_service/routing/prefill_estimate.h"

namespace kvrelay {

using TransportWrapper =
    std::function<std::unique_ptr<ReceivingTransport>(std::unique_ptr<ReceivingTransport>)>;

// The workers that can compute prompts for this one: the prefill workers, and its peers. It ranks
// them, asks them what they could do, and calls them. Thread-safe.
class PrefillFleet {
 public:
  // What is known of one worker.
  struct Record {
    const std::string address;
    const bool is_peer;
    const std::shared_ptr<BookedWork> booked = std::make_shared<BookedWork>();
    // The fleet's lock guards the rest.
    PrefillEstimate estimate;
    std::string boot_id;
    std::optional<v1::InspectResponse> answer;  // To the latest survey.
    TimePoint next_survey;

    std::string name() const;
  };
  using Member = std::shared_ptr<Record>;

  // The workers that can take a prompt, the prefill workers first, and an offer for each.
  struct Survey {
    std::vector<Member> members;
    std::vector<WorkerOffer> offers;
  };

  // One worker's answer to InspectAll().
  struct Report {
    absl::Status status;
    v1::InspectResponse response;
    std::string address;
    bool is_peer = false;
    absl::Status failure;  // Why the worker is set aside. OK if it is not.
  };

  PrefillFleet(std::vector<Address> prefill_workers, std::vector<Address> peers,
               ReceiverOptions options, TransportWrapper wrap, const RoleContext& context);

  std::vector<PeerSet::Member> prefill_workers() const { return prefill_workers_.members(); }

  // Returns the prefill worker that is likely to finish the import first, leaving out those that
  // have been `tried`. Returns null if none is worth asking. It asks nobody.
  Member Choose(const KvImport& import, std::span<const Member> tried);

  // Asks the most promising workers of each kind for their cache, queue and speed. It blocks for a
  // fraction of a second at most.
  Survey Inspect(const KvImport& import);
  // Asks every worker, the prefill workers first and those that are down too. A name without an
  // address gets a report as well. The answers do not change where prompts go.
  std::vector<Report> InspectAll(Duration timeout);

  // Returns how many leading tokens the worker probably has. If it `will_cache` them all, that is
  // noted for later prompts.
  int NoteAssigned(const Member& member, const KvImport& import, bool will_cache);

  // Runs one call, and learns from it. A worker that fails is set aside. `lane` is as in PeerSet.
  ImportResult Fetch(const Member& member, const KvImport& import, const HandoffPart& part,
                     int lane = 0);

 private:
  struct Ranked {
    Member member;
    PeerSet::Member state;
  };

  PeerSet& SetOf(bool is_peer) { return is_peer ? peers_ : prefill_workers_; }
  Fingerprint FingerprintOf(const KvImport& import) const;
  // These four need the lock.
  std::vector<Ranked> Rank(bool are_peers, const KvImport& import);
  void NoteAnswer(Record& record, const absl::Status& status,
                  const v1::InspectResponse& response) const;
  WorkerOffer OfferOf(const Record& record, const v1::InspectResponse& response) const;
  void Learn(Record& record, const ReceiveResult& result, Duration elapsed);

  const ReceiverOptions options_;
  const TransportWrapper wrap_;
  const Engine& engine_;
  const std::string boot_id_;
  PeerSet prefill_workers_;
  PeerSet peers_;
  std::mutex mutex_;
  std::map<std::string, Member> records_[2];  // By Record::is_peer and address.
};

}  // namespace kvrelay
