// The state machine that decides which worker may use a session. It does no I/O: Step() takes one
// worker's state for one session and an event, and returns the next state, what to write to disk
// and what to send. SessionTable::Claim does the writing, and decode_service/migration the sending.
//
// A takeover moves a session in four steps, each of which is on disk before the next begins:
//
//   owner                                        taker
//   kOwned, epoch e      ---- the session --->   1. kArriving, epoch e + 1
//   2. kFenced, e + 1    <------ stored ------
//                        ------- fenced ----->   3. kOwned, e + 1
//   4. drops the fence   <------ active ------
//
// Each takeover has a random fencing token, which the arriving copy and the fence both store. The
// taker serves the session only once it knows of a fence with its token, so there is never a second
// owner, and the owner fences only once the taker has stored a copy, so nothing is lost.
//
// A restart needs no event: a record holds the Ownership of its last write, and the rest of the
// state ends with its claim anyway. A worker that is left kArriving or kFenced, by a restart or a
// lost message, surveys its peers until the answers settle the takeover.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace kvrelay {

// Numbered as `Standing` in peer.proto.
enum class OwnershipState {
  kUnknown,     // This worker has no copy.
  kOwned,       // This worker, and no other, may use the session.
  kArriving,    // This worker has a copy, but does not know that the old owner has fenced itself.
  kFenced,      // This worker has given the session up, and keeps only a record of that: a fence.
  kDeleted,     // This worker has deleted the session.
  kUnreadable,  // This worker's record is damaged, or belongs to another model.
};

// What a worker stores about its right to a session, and tells the peers that ask.
struct Ownership {
  OwnershipState state = OwnershipState::kUnknown;
  int64_t epoch = 0;          // Each takeover adds one, and so does the deletion.
  std::string fencing_token;  // Identifies the takeover that began this epoch.

  bool operator==(const Ownership&) const = default;
  // Whether the worker has the session's tokens and KV.
  bool has_contents() const {
    return state == OwnershipState::kOwned || state == OwnershipState::kArriving;
  }
  // Whether this is worth keeping in memory for a while after the record has been erased. Such a
  // tombstone tells a peer that the session has moved or was deleted.
  bool is_tombstone() const { return !has_contents() && epoch > 0; }
};

namespace ownership {

// A worker handles the events of a session under a claim, one claim at a time.
struct State {
  Ownership ownership;

  // The members below are forgotten when the claim ends.
  // The takeover that this claim has begun, as the owner or as the taker, and is waiting in.
  std::string pending_token;
  // The highest epoch in the last survey that found no owner.
  std::optional<int64_t> last_surveyed_epoch;
};

// One peer's answer to LocateSession.
struct Report {
  std::string peer;
  Ownership ownership;
  bool is_claimed = false;
};

// The peers answer at different moments, so a session that moves can slip through a survey. A
// worker that is among its own --peers reports too.
struct Survey {
  std::vector<Report> reports;
  bool is_complete = true;  // False if any peer did not answer.
};

// Events that start on this worker.

// A call needs the session.
struct Use {};
// A call has changed the session's contents.
struct Change {};
// A call deletes the session, or its record has expired.
struct Remove {};
// A call deletes the session after Use has failed.
struct ForceRemove {};

// Events that end a survey.

struct SurveyedForUse {
  Survey survey;
  std::string new_token;  // Random. It becomes the fencing token if a takeover begins.
};
struct SurveyedForRemoval {
  Survey survey;
};
// This survey runs without a claim, so that it holds up no call.
struct SurveyedForSettling {
  Survey survey;
  Ownership before;  // This worker's own, from before it asked any peer.
};

// The events of a takeover, in their order. One that a drain leads has the same events.

// On the owner: a taker asks for the session, or a drain is about to send it unasked.
struct Give {
  std::string token;
  std::vector<std::string> fenced_tokens;  // The tokens of the fences that the taker has seen.
};
// On the taker: a copy of the session has come.
struct Received {
  std::string token;
  int64_t epoch = 0;  // The sender's.
};
// On the owner: the taker has stored its copy.
struct Stored {
  std::string token;
};
// On the taker: the owner has stored its fence.
struct Fenced {
  std::string token;
};
// On the old owner: the taker owns the session.
struct Activated {
  std::string token;
};

using Event = std::variant<Use, Change, Remove, ForceRemove, SurveyedForUse, SurveyedForRemoval,
                           SurveyedForSettling, Give, Received, Stored, Fenced, Activated>;

enum class Write {
  kNone,
  kStore,  // Replace the record by one with the next ownership, and with contents if that has any.
  kErase,  // Remove the record.
};

enum class Send {
  // To the source of the event.
  kRefusal,  // The event does not apply in this state.
  kDone,     // The event has had its effect. After Use and its survey, the worker is the owner.
  kNotFound,
  kUnreadable,   // No worker can serve the session, and one has a record that it cannot read.
  kUnreachable,  // The owner may be a peer that did not answer.
  kInDoubt,      // Every peer answered, and they have only one half of a takeover.

  // To every peer. The answers come back as the survey that matches the event.
  kSurvey,

  // To the other side of a takeover, where they become Give, Received, Stored, Fenced and
  // Activated.
  kTakeRequest,
  kSession,
  kStored,
  kFenced,
  kActivated,
};

// A driver does the write first. Only if that succeeds does it adopt `next`, and then send.
struct Transition {
  Send send = Send::kRefusal;
  State next;
  Write write = Write::kNone;

  // For kTakeRequest: whom to ask, and what to put in its Give.
  std::string peer;
  std::vector<std::string> fenced_tokens;
};

Transition Step(const State& state, const Event& event);

}  // namespace ownership
}  // namespace kvrelay
