// Runs the ownership state machine through the histories of a simulated fleet. See
// simulated_fleet.h for what may happen in one, and simulated_checks.cc for what must hold.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <variant>

#include "decode_service/sessions/ownership.h"
#include "tests/decode_service/migration/search.h"

namespace kvrelay::test {
namespace {

using ownership::Event;
using ownership::State;
using ownership::Step;
using ownership::Transition;
using ::testing::StartsWith;

void ExpectNoFailure(const SearchResult& result, int min_states) {
  EXPECT_TRUE(result.failure.empty()) << result.failure;
  // A simulation that had lost most of its moves would pass too.
  EXPECT_GE(result.num_states, min_states);
}

TEST(SimulationTest, TwoWorkersKeepOneOwnerInEveryHistory) {
  ExpectNoFailure(
      SearchAllHistories({.num_workers = 2, .num_operations = 3, .num_faults = 1}, Step), 10'000);
  ExpectNoFailure(
      SearchAllHistories({.num_workers = 2, .num_operations = 2, .num_faults = 3}, Step), 10'000);
}

TEST(SimulationTest, ThreeWorkersKeepOneOwnerInEveryHistory) {
  ExpectNoFailure(SearchAllHistories({.num_workers = 3, .num_operations = 3}, Step), 100'000);
  ExpectNoFailure(
      SearchAllHistories({.num_workers = 3, .num_operations = 2, .num_faults = 2}, Step), 10'000);
}

TEST(SimulationTest, WorkersWithoutDisksNeverServeAnOutdatedCopy) {
  const FleetBounds bounds{
      .num_workers = 3, .num_operations = 2, .num_faults = 1, .has_disks = false};
  ExpectNoFailure(SearchAllHistories(bounds, Step), 10'000);
}

TEST(SimulationTest, LongRandomHistoriesKeepOneOwner) {
  for (int num_workers = 2; num_workers <= SimulatedFleet::kMaxWorkers; ++num_workers) {
    const FleetBounds bounds{num_workers, /*num_operations=*/40, /*num_faults=*/10};
    ExpectNoFailure(SearchRandomHistories(bounds, Step, /*num_seeds=*/300), 10'000);
  }
}

// Each machine below breaks one rule, to show that the rule is needed and that the checks notice.

std::string FailureOf(Machine broken) {
  return SearchAllHistories({.num_workers = 2, .num_operations = 3, .num_faults = 1}, broken)
      .failure;
}

Transition ActivatesWithoutAFence(const State& state, const Event& event) {
  Transition transition = Step(state, event);
  if (transition.send == ownership::Send::kStored)
    transition.next.ownership.state = OwnershipState::kOwned;
  return transition;
}

Transition KeepsItsFenceOffTheDisk(const State& state, const Event& event) {
  Transition transition = Step(state, event);
  if (transition.send == ownership::Send::kFenced) transition.write = ownership::Write::kNone;
  return transition;
}

Transition FencesAfterItsClaimHasEnded(const State& state, const Event& event) {
  const auto* stored = std::get_if<ownership::Stored>(&event);
  return Step(stored ? State{state.ownership, stored->token} : state, event);
}

Transition OverlooksTheOwnersClaim(const State& state, const Event& event) {
  Event seen = event;
  if (auto* surveyed = std::get_if<ownership::SurveyedForSettling>(&seen)) {
    for (ownership::Report& report : surveyed->survey.reports) report.is_claimed = false;
  }
  return Step(state, seen);
}

Transition DropsItsFenceAtOnce(const State& state, const Event& event) {
  Transition transition = Step(state, event);
  if (transition.send == ownership::Send::kFenced) transition.write = ownership::Write::kErase;
  return transition;
}

Transition TakesAnyCopyForANewOne(const State& state, const Event& event) {
  const auto* received = std::get_if<ownership::Received>(&event);
  return Step(received ? State{state.ownership, received->token} : state, event);
}

TEST(SimulationTest, FindsTwoOwnersIfTheFenceIsSkippedOrNotDurable) {
  EXPECT_THAT(FailureOf(ActivatesWithoutAFence), StartsWith("the session has two owners"));
  EXPECT_THAT(FailureOf(KeepsItsFenceOffTheDisk), StartsWith("the session has two owners"));
}

TEST(SimulationTest, FindsALossIfAnOwnerFencesForAnOutdatedCopy) {
  EXPECT_THAT(FailureOf(FencesAfterItsClaimHasEnded), StartsWith("the session is lost"));
}

TEST(SimulationTest, FindsALossIfATakerDropsACopyThatIsStillNeeded) {
  EXPECT_THAT(FailureOf(OverlooksTheOwnersClaim), StartsWith("the session is lost"));
  EXPECT_THAT(FailureOf(TakesAnyCopyForANewOne), StartsWith("the session is lost"));
}

TEST(SimulationTest, FindsNoRecoveryIfTheFenceGoesTooSoon) {
  EXPECT_THAT(FailureOf(DropsItsFenceAtOnce), StartsWith("settling leaves no owner"));
}

TEST(SimulationTest, RandomHistoriesFindABrokenRuleToo) {
  const FleetBounds bounds{.num_workers = 3, .num_operations = 40, .num_faults = 10};
  EXPECT_THAT(SearchRandomHistories(bounds, OverlooksTheOwnersClaim, /*num_seeds=*/300).failure,
              StartsWith("the session is lost"));
}

}  // namespace
}  // namespace kvrelay::test
