// A few workers, their disks and the network between them, for one session. Every decision is made
// by the ownership state machine; this file stands in for SessionTable::Claim and for gRPC.
//
// The model assumes three things:
// - A write either succeeds or leaves the old record, which is what StateDir promises.
// - A call does not outlive the process that it was sent to.
// - A call does not outlive a tombstone, which lasts for a minute.
// Otherwise it is more hostile than gRPC: any message may be lost, or be delivered at any later
// time, even after its stream has ended, and any but the one that opens a stream may come twice.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "decode_service/sessions/ownership.h"

namespace kvrelay::test {

// ownership::Step(), or a broken version of it.
using Machine = ownership::Transition (*)(const ownership::State&, const ownership::Event&);

// Changes, delays, lost messages and timeouts are always unlimited.
struct FleetBounds {
  int num_workers = 2;
  int num_operations = 0;  // Lookups, drain offers, deletions and attempts to settle.
  int num_faults = 0;      // Crashes, failed writes and duplicated messages.
  bool has_disks =
      true;  // Without disks, a crash may lose the session but must break no other rule.
};

// One thing that can happen next.
struct Move {
  enum Kind : uint8_t {
    // Operations.
    kUse,
    kOffer,
    kDelete,
    kBeginSettling,
    // Progress.
    kChange,
    kAnswer,
    kAnswerSettler,
    kEndSurvey,
    kEndSettling,
    kDeliver,
    kTimeOut,
    kForgetTombstone,
    // Faults.
    kLose,
    kDuplicate,
    kCrash,
  };

  Kind kind;
  int worker = 0;
  int other = 0;  // A peer, or the index of a message.
  bool write_fails = false;
};

// Made of bytes only, so that a search can copy, hash and compare it quickly without optimisation.
class SimulatedFleet {
 public:
  static constexpr int kMaxWorkers = 4;

  // Worker 0 begins as the owner.
  explicit SimulatedFleet(const FleetBounds& bounds);

  void ListMoves(std::vector<Move>& moves) const;
  // Returns false, for a move that is then to be discarded, if it has no write that could fail.
  bool Make(const Move& move, Machine machine);
  std::string Describe(const Move& move) const;

  // Returns the safety rule that is broken, or null.
  const char* FindViolation() const;

  // Loses every message and ends every call, which is the worst way for the faults to stop.
  void EndCalls();
  // After EndCalls(): lets the workers settle, and then has each use the session in turn. Returns
  // what went wrong, or null.
  const char* Recover(Machine machine);

  std::string_view bytes() const { return {reinterpret_cast<const char*>(this), sizeof(*this)}; }

 private:
  static constexpr int kMaxMessages = 6;

  // An Ownership with a number for its token, of which 0 is none.
  struct Record {
    uint8_t state, epoch, token;
    bool is_current;  // Whether the contents include every acknowledged change.

    bool is(OwnershipState other) const { return state == static_cast<uint8_t>(other); }
  };

  struct Answers {
    enum Status : uint8_t { kNotAsked, kAwaited, kIdle, kClaimed };
    Status status[kMaxWorkers];
    Record records[kMaxWorkers];
  };

  enum class Claim : uint8_t { kNone, kSurveyForUse, kSurveyForRemoval, kTakeover };

  struct Worker {
    Record memory, disk;
    Claim claim;
    uint8_t pending_token;
    uint8_t last_surveyed_epoch;  // One more than the epoch, or 0 for none.
    Answers answers;
    bool is_settling;
    Record before_settling;
    Answers settler_answers;
  };

  struct Message {
    uint8_t send, from, to, token, epoch;
    bool is_current;
    uint8_t fenced_tokens[kMaxWorkers];
  };

  void ListMovesOf(int worker, std::vector<Move>& moves) const;
  bool CanDeliver(const Message& message) const;

  // What Handle() needs besides the event.
  struct Cause {
    Machine machine;
    int worker;
    bool write_fails = false;
    int peer = 0;             // Who gets the reply.
    uint8_t token = 0;        // The token of the reply.
    bool is_current = false;  // Of the copy that a Received event brings.
  };

  // Steps the machine, and carries out its write and its send. Returns whether there was a write.
  bool Handle(const Cause& cause, const ownership::Event& event);
  void Dispatch(const Cause& cause, const ownership::Event& event,
                const ownership::Transition& transition);
  bool Deliver(Cause cause, int index);
  bool EndSurvey(const Cause& cause);
  bool EndSettling(const Cause& cause);
  void Ask(int worker, Answers& answers) const;
  void Answer(int peer, Answers& answers) const;
  ownership::Survey SurveyOf(int worker, Answers answers) const;
  void OutdateOtherCopies(int worker);
  void EndClaim(int worker);
  void Crash(int worker);
  void LoseCallsTo(int worker);
  void Post(Message message);
  Message TakeMessage(int index);
  void RunCall(int worker, Machine machine);
  int Count(OwnershipState state) const;

  static Ownership Expand(const Record& record);

  Worker workers_[kMaxWorkers] = {};
  Message messages_[kMaxMessages] = {};  // Sorted, so that equal fleets have equal bytes.
  uint8_t num_messages_ = 0;
  uint8_t num_workers_;
  uint8_t num_operations_left_;
  uint8_t num_faults_left_;
  uint8_t last_token_ = 0;
  bool has_disks_;
  bool is_deleted_ = false;   // A deletion has been acknowledged.
  bool may_be_lost_ = false;  // A worker without a disk has crashed.
  bool was_denied_ = false;   // A call was told that the session does not exist while it did.
};

}  // namespace kvrelay::test
