#include "tests/decode_service/migration/simulated_fleet.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace kvrelay::test {
namespace {

using enum OwnershipState;
using ownership::Send;
using ownership::Write;

static_assert(std::has_unique_object_representations_v<SimulatedFleet>);

std::string TokenText(uint8_t token) {
  return token == 0 ? "" : std::string{static_cast<char>(token)};
}
uint8_t TokenNumber(const std::string& text) { return text.c_str()[0]; }

}  // namespace

SimulatedFleet::SimulatedFleet(const FleetBounds& bounds)
    : num_workers_(bounds.num_workers),
      num_operations_left_(bounds.num_operations),
      num_faults_left_(bounds.num_faults),
      has_disks_(bounds.has_disks) {
  workers_[0].memory = workers_[0].disk = {static_cast<uint8_t>(kOwned), 0, 0, true};
}

Ownership SimulatedFleet::Expand(const Record& record) {
  return {static_cast<OwnershipState>(record.state), record.epoch, TokenText(record.token)};
}

bool SimulatedFleet::Make(const Move& move, Machine machine) {
  if (move.kind <= Move::kBeginSettling) --num_operations_left_;
  if (move.kind >= Move::kDuplicate || move.write_fails) --num_faults_left_;
  Worker& worker = workers_[move.worker];
  Cause cause{machine, move.worker, move.write_fails, move.other};
  bool has_written = false;
  switch (move.kind) {
    case Move::kUse:
      Handle(cause, ownership::Use());
      break;
    case Move::kOffer:
      cause.token = ++last_token_;
      Handle(cause, ownership::Give{TokenText(cause.token)});
      break;
    case Move::kDelete:
      has_written = worker.memory.is(kOwned) ? Handle(cause, ownership::Remove())
                                             : Handle(cause, ownership::ForceRemove());
      break;
    case Move::kBeginSettling:
      worker.is_settling = true;
      worker.before_settling = worker.memory;
      worker.before_settling.is_current = false;
      Ask(move.worker, worker.settler_answers);
      break;
    case Move::kChange:
      Handle(cause, ownership::Change());
      break;
    case Move::kAnswer:
      Answer(move.other, worker.answers);
      break;
    case Move::kAnswerSettler:
      Answer(move.other, worker.settler_answers);
      break;
    case Move::kEndSurvey:
      has_written = EndSurvey(cause);
      break;
    case Move::kEndSettling:
      has_written = EndSettling(cause);
      break;
    case Move::kDeliver:
      has_written = Deliver(cause, move.other);
      break;
    case Move::kTimeOut:
      EndClaim(move.worker);
      break;
    case Move::kForgetTombstone:
      worker.memory = {};
      LoseCallsTo(move.worker);
      break;
    case Move::kLose:
      TakeMessage(move.other);
      break;
    case Move::kDuplicate:
      Post(messages_[move.other]);
      break;
    case Move::kCrash:
      Crash(move.worker);
      break;
  }
  return has_written || !move.write_fails;
}

bool SimulatedFleet::Handle(const Cause& cause, const ownership::Event& event) {
  Worker& worker = workers_[cause.worker];
  ownership::State state{Expand(worker.memory), TokenText(worker.pending_token)};
  if (worker.last_surveyed_epoch > 0) state.last_surveyed_epoch = worker.last_surveyed_epoch - 1;
  const ownership::Transition transition = cause.machine(state, event);
  const bool writes = transition.write != Write::kNone;
  EndClaim(cause.worker);
  if (writes && cause.write_fails) return true;

  const Ownership& next = transition.next.ownership;
  const bool takes_copy = writes && std::holds_alternative<ownership::Received>(event);
  worker.memory = {
      static_cast<uint8_t>(next.state), static_cast<uint8_t>(next.epoch),
      TokenNumber(next.fencing_token),
      next.has_contents() && (takes_copy ? cause.is_current : worker.memory.is_current)};
  if (transition.write == Write::kStore) worker.disk = worker.memory;
  if (transition.write == Write::kErase) worker.disk = {};
  Dispatch(cause, event, transition);

  // A call that waits for nothing ends its claim. The real drivers hold some claims for longer,
  // which is the same as delaying the messages that would need them.
  if (worker.claim != Claim::kNone) {
    worker.pending_token = TokenNumber(transition.next.pending_token);
    worker.last_surveyed_epoch = transition.next.last_surveyed_epoch.value_or(-1) + 1;
  }
  return writes;
}

void SimulatedFleet::Dispatch(const Cause& cause, const ownership::Event& event,
                              const ownership::Transition& transition) {
  Worker& worker = workers_[cause.worker];
  const bool removes = std::holds_alternative<ownership::Remove>(event) ||
                       std::holds_alternative<ownership::ForceRemove>(event) ||
                       std::holds_alternative<ownership::SurveyedForRemoval>(event);
  Message message{static_cast<uint8_t>(transition.send), static_cast<uint8_t>(cause.worker),
                  static_cast<uint8_t>(cause.peer), cause.token};
  switch (transition.send) {
    case Send::kDone:
      is_deleted_ |= removes;
      if (std::holds_alternative<ownership::Change>(event)) OutdateOtherCopies(cause.worker);
      return;
    case Send::kNotFound:
      was_denied_ |= !is_deleted_ && !may_be_lost_;
      return;
    case Send::kSurvey:
      worker.claim = removes ? Claim::kSurveyForRemoval : Claim::kSurveyForUse;
      return Ask(cause.worker, worker.answers);
    case Send::kTakeRequest:
      worker.claim = Claim::kTakeover;
      message.to = transition.peer[0] - '0';
      message.token = ++last_token_;
      std::ranges::transform(transition.fenced_tokens, message.fenced_tokens, TokenNumber);
      return Post(message);
    case Send::kSession:
      worker.claim = Claim::kTakeover;
      message.epoch = worker.memory.epoch;
      message.is_current = worker.memory.is_current;
      return Post(message);
    case Send::kStored:
    case Send::kFenced:
    case Send::kActivated:
      return Post(message);
    default:
      return;
  }
}

bool SimulatedFleet::Deliver(Cause cause, int index) {
  const Message message = TakeMessage(index);
  cause.peer = message.from;
  cause.token = message.token;
  cause.is_current = message.is_current;
  const std::string token = TokenText(message.token);
  switch (static_cast<Send>(message.send)) {
    case Send::kTakeRequest: {
      ownership::Give give{token};
      for (const uint8_t fenced : message.fenced_tokens) {
        if (fenced != 0) give.fenced_tokens.push_back(TokenText(fenced));
      }
      return Handle(cause, give);
    }
    case Send::kSession:
      return Handle(cause, ownership::Received{token, message.epoch});
    case Send::kStored:
      return Handle(cause, ownership::Stored{token});
    case Send::kFenced:
      return Handle(cause, ownership::Fenced{token});
    default:
      return Handle(cause, ownership::Activated{token});
  }
}

void SimulatedFleet::Ask(int worker, Answers& answers) const {
  for (int peer = 0; peer < num_workers_; ++peer) {
    if (peer != worker) answers.status[peer] = Answers::kAwaited;
  }
}

void SimulatedFleet::Answer(int peer, Answers& answers) const {
  const Worker& asked = workers_[peer];
  // Only an owner's claim matters to the machine, and leaving out the others saves states.
  const bool is_claimed = asked.claim != Claim::kNone && asked.memory.is(kOwned);
  answers.status[peer] = is_claimed ? Answers::kClaimed : Answers::kIdle;
  answers.records[peer] = asked.memory;
  answers.records[peer].is_current = false;
}

ownership::Survey SimulatedFleet::SurveyOf(int worker, Answers answers) const {
  // A worker may be among its own --peers. Here every second one is.
  if (worker % 2 == 0) Answer(worker, answers);
  ownership::Survey survey;
  for (int peer = 0; peer < num_workers_; ++peer) {
    if (answers.status[peer] >= Answers::kIdle) {
      survey.reports.push_back({std::string(1, static_cast<char>('0' + peer)),
                                Expand(answers.records[peer]),
                                answers.status[peer] == Answers::kClaimed});
    } else if (peer != worker) {
      survey.is_complete = false;
    }
  }
  return survey;
}

bool SimulatedFleet::EndSurvey(const Cause& cause) {
  const Worker& worker = workers_[cause.worker];
  ownership::Survey survey = SurveyOf(cause.worker, worker.answers);
  if (worker.claim == Claim::kSurveyForRemoval)
    return Handle(cause, ownership::SurveyedForRemoval{std::move(survey)});
  return Handle(cause, ownership::SurveyedForUse{std::move(survey), TokenText(last_token_ + 1)});
}

bool SimulatedFleet::EndSettling(const Cause& cause) {
  Worker& worker = workers_[cause.worker];
  const ownership::Event event = ownership::SurveyedForSettling{
      SurveyOf(cause.worker, worker.settler_answers), Expand(worker.before_settling)};
  worker.is_settling = false;
  worker.before_settling = {};
  worker.settler_answers = {};
  return Handle(cause, event);
}

void SimulatedFleet::OutdateOtherCopies(int worker) {
  for (int other = 0; other < num_workers_; ++other) {
    if (other != worker)
      workers_[other].memory.is_current = workers_[other].disk.is_current = false;
  }
  for (int i = 0; i < num_messages_; ++i) messages_[i].is_current = false;
}

void SimulatedFleet::EndClaim(int worker) {
  Worker& ended = workers_[worker];
  ended.claim = Claim::kNone;
  ended.pending_token = ended.last_surveyed_epoch = 0;
  ended.answers = {};
}

void SimulatedFleet::Crash(int worker) {
  const Record disk = has_disks_ ? workers_[worker].disk : Record{};
  may_be_lost_ |= !has_disks_;
  workers_[worker] = {disk, disk};
  LoseCallsTo(worker);
}

void SimulatedFleet::LoseCallsTo(int worker) {
  for (int i = num_messages_ - 1; i >= 0; --i) {
    if (messages_[i].to == worker) TakeMessage(i);
  }
  for (Worker& other : workers_) {
    for (Answers* answers : {&other.answers, &other.settler_answers}) {
      if (answers->status[worker] == Answers::kAwaited)
        answers->status[worker] = Answers::kNotAsked;
    }
  }
}

// A network that is full loses the message.
void SimulatedFleet::Post(Message message) {
  if (num_messages_ == kMaxMessages) return;
  int place = num_messages_++;
  for (; place > 0 && std::memcmp(&messages_[place - 1], &message, sizeof(message)) > 0; --place)
    messages_[place] = messages_[place - 1];
  messages_[place] = message;
}

SimulatedFleet::Message SimulatedFleet::TakeMessage(int index) {
  const Message message = messages_[index];
  for (--num_messages_; index < num_messages_; ++index) messages_[index] = messages_[index + 1];
  messages_[num_messages_] = {};
  return message;
}

}  // namespace kvrelay::test
