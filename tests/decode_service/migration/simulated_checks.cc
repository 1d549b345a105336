// What must hold in a SimulatedFleet. The checks look only at memory, disks and replies, and share
// no rule with the machine.
#include "tests/decode_service/migration/simulated_fleet.h"

namespace kvrelay::test {

const char* SimulatedFleet::FindViolation() const {
  int num_owners = 0;
  bool is_on_a_disk = false;
  for (int i = 0; i < num_workers_; ++i) {
    const Worker& worker = workers_[i];
    is_on_a_disk |= worker.disk.is_current;
    // A crash would make an owner of a worker whose disk says that it is one.
    const Record& record = worker.memory.is(OwnershipState::kOwned) ? worker.memory : worker.disk;
    if (!record.is(OwnershipState::kOwned)) continue;
    if (++num_owners > 1) return "the session has two owners";
    if (is_deleted_) return "a deleted session has an owner";
    if (!record.is_current) return "the owner lacks an acknowledged change";
  }
  if (!is_on_a_disk && !is_deleted_ && !may_be_lost_) return "the session is lost";
  return was_denied_ ? "a call was told that the session does not exist" : nullptr;
}

void SimulatedFleet::EndCalls() {
  for (Worker& worker : workers_) worker = {worker.memory, worker.disk};
  while (num_messages_ > 0) TakeMessage(0);
  // No budget applies to the recovery, so fleets that differ only in theirs recover alike.
  num_operations_left_ = num_faults_left_ = 0;
}

const char* SimulatedFleet::Recover(Machine machine) {
  // The first round activates or drops the arriving copies, and the second drops the fences.
  for (int round = 0; round < 2; ++round) {
    for (int i = 0; i < num_workers_; ++i) {
      if (!workers_[i].disk.is(OwnershipState::kArriving) &&
          !workers_[i].disk.is(OwnershipState::kFenced))
        continue;
      Make({Move::kBeginSettling, i}, machine);
      for (int peer = 0; peer < num_workers_; ++peer) {
        if (peer != i) Make({Move::kAnswerSettler, i, peer}, machine);
      }
      Make({Move::kEndSettling, i}, machine);
      if (const char* violation = FindViolation()) return violation;
    }
  }
  const bool must_exist = !is_deleted_ && !may_be_lost_;
  if (must_exist && Count(OwnershipState::kOwned) != 1) return "settling leaves no owner";
  if (must_exist && Count(OwnershipState::kArriving) + Count(OwnershipState::kFenced) > 0)
    return "settling leaves half of a takeover on a disk";
  for (int i = 0; i < num_workers_; ++i) {
    RunCall(i, machine);
    if (const char* violation = FindViolation()) return violation;
    if (must_exist && !workers_[i].memory.is(OwnershipState::kOwned))
      return "a worker cannot take the session over";
  }
  return nullptr;
}

// Runs a call that needs the session to its end, without faults.
void SimulatedFleet::RunCall(int worker, Machine machine) {
  constexpr int kMaxSteps = 16;
  Make({Move::kUse, worker}, machine);
  for (int step = 0; step < kMaxSteps; ++step) {
    if (workers_[worker].claim == Claim::kSurveyForUse) {
      for (int peer = 0; peer < num_workers_; ++peer) {
        if (peer != worker) Make({Move::kAnswer, worker, peer}, machine);
      }
      Make({Move::kEndSurvey, worker}, machine);
    } else if (num_messages_ > 0) {
      Make({Move::kDeliver, messages_[0].to, 0}, machine);
    }
  }
  EndCalls();
}

int SimulatedFleet::Count(OwnershipState state) const {
  int count = 0;
  for (const Worker& worker : workers_) count += worker.disk.is(state);
  return count;
}

}  // namespace kvrelay::test
