// What can happen next in a SimulatedFleet.
#include <string>

#include "tests/decode_service/migration/simulated_fleet.h"

namespace kvrelay::test {

void SimulatedFleet::ListMoves(std::vector<Move>& moves) const {
  moves.clear();
  for (int worker = 0; worker < num_workers_; ++worker) ListMovesOf(worker, moves);
  for (int i = 0; i < num_messages_; ++i) {
    const Message& message = messages_[i];
    if (CanDeliver(message)) moves.push_back({Move::kDeliver, message.to, i});
    moves.push_back({Move::kLose, message.to, i});
    // A second request would open a second stream, whose replies would reach nobody.
    if (num_faults_left_ > 0 && message.send != static_cast<uint8_t>(ownership::Send::kTakeRequest))
      moves.push_back({Move::kDuplicate, message.to, i});
  }
  if (num_faults_left_ == 0) return;
  for (size_t i = 0, count = moves.size(); i < count; ++i) {
    const Move move = moves[i];
    if (move.kind == Move::kDelete || move.kind == Move::kEndSurvey ||
        move.kind == Move::kEndSettling || move.kind == Move::kDeliver)
      moves.push_back({move.kind, move.worker, move.other, /*write_fails=*/true});
  }
}

void SimulatedFleet::ListMovesOf(int worker, std::vector<Move>& moves) const {
  using enum OwnershipState;
  const Worker& self = workers_[worker];
  const bool is_idle = self.claim == Claim::kNone, is_owner = self.memory.is(kOwned);
  const bool may_begin = is_idle && num_operations_left_ > 0;
  const bool is_half_done = self.disk.is(kArriving) || self.disk.is(kFenced);
  const auto add_if = [&](bool is_possible, Move::Kind kind, int other = 0) {
    if (is_possible) moves.push_back({kind, worker, other});
  };
  add_if(may_begin && !is_owner, Move::kUse);
  add_if(may_begin && (is_owner || self.memory.is(kArriving)), Move::kDelete);
  add_if(may_begin && is_half_done && !self.is_settling, Move::kBeginSettling);
  add_if(is_idle && is_owner, Move::kChange);
  for (int peer = 0; peer < num_workers_; ++peer) {
    add_if(may_begin && is_owner && peer != worker, Move::kOffer, peer);
    add_if(self.answers.status[peer] == Answers::kAwaited, Move::kAnswer, peer);
    add_if(self.settler_answers.status[peer] == Answers::kAwaited, Move::kAnswerSettler, peer);
  }
  // A survey may end at any time. The answers that it still awaits are then lost.
  add_if(!is_idle && self.claim != Claim::kTakeover, Move::kEndSurvey);
  add_if(is_idle && self.is_settling, Move::kEndSettling);
  add_if(self.claim == Claim::kTakeover, Move::kTimeOut);
  add_if(is_idle && self.disk.is(kUnknown) && self.memory.epoch > 0, Move::kForgetTombstone);
  add_if(num_faults_left_ > 0, Move::kCrash);
}

// A message waits while the worker's claim belongs to another call.
bool SimulatedFleet::CanDeliver(const Message& message) const {
  const Worker& receiver = workers_[message.to];
  return receiver.claim == Claim::kNone || receiver.pending_token == message.token;
}

std::string SimulatedFleet::Describe(const Move& move) const {
  const std::string peer = "worker " + std::to_string(move.other);
  std::string message;
  if (move.kind == Move::kDeliver || move.kind == Move::kLose || move.kind == Move::kDuplicate) {
    constexpr const char* kNames[] = {"request", "session", "stored", "fenced", "activated"};
    const Message& it = messages_[move.other];
    message = std::string("`") + kNames[it.send - static_cast<int>(ownership::Send::kTakeRequest)] +
              "` of takeover " + std::to_string(it.token);
  }
  // In the order of Move::Kind.
  const std::string phrases[] = {"is asked for the session",
                                 "drains, and sends the session to " + peer,
                                 "is asked to delete the session",
                                 "begins to settle",
                                 "changes the session",
                                 "gets the answer of " + peer,
                                 "gets, for settling, the answer of " + peer,
                                 "ends its survey",
                                 "ends settling",
                                 "gets " + message,
                                 "times out",
                                 "forgets its tombstone",
                                 "will never get " + message,
                                 "will get a duplicate " + message,
                                 "crashes and restarts"};
  return "worker " + std::to_string(move.worker) + " " + phrases[move.kind] +
         (move.write_fails ? ", and its write fails" : "");
}

}  // namespace kvrelay::test
