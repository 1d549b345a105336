// The rules that the simulation does not reach: unreadable records, the choice of an error, and
// histories beyond its bounds.
#include "decode_service/sessions/ownership.h"

#include <gtest/gtest.h>

namespace kvrelay::ownership {
namespace {

using enum OwnershipState;

// Returns what a worker sends once two surveys in a row have given the same answers.
Send VerdictOn(const Ownership& ours, const Survey& survey) {
  const Transition first = Step({ours}, SurveyedForUse{survey, "first"});
  EXPECT_EQ(first.send, Send::kSurvey);
  return Step(first.next, SurveyedForUse{survey, "second"}).send;
}

TEST(OwnershipTest, ASessionIsNotFoundOnlyIfEveryPeerAnswersAndNoneHasPartOfIt) {
  EXPECT_EQ(VerdictOn({}, {{{"a"}}}), Send::kNotFound);
  EXPECT_EQ(VerdictOn({}, {{{"a"}}, /*is_complete=*/false}), Send::kUnreachable);
  EXPECT_EQ(VerdictOn({}, {{{"a", {kFenced, 1, "t"}}}}), Send::kInDoubt);
  EXPECT_EQ(VerdictOn({kArriving, 1, "t"}, {{{"a"}}}), Send::kInDoubt);
  EXPECT_EQ(VerdictOn({}, {{{"a", {kUnreadable}}}, /*is_complete=*/false}), Send::kUnreadable);
}

TEST(OwnershipTest, AnUnreadableRecordGivesWayToAPeersCopyAndCanBeDeleted) {
  const State unreadable{{kUnreadable}};
  const Transition take = Step(unreadable, SurveyedForUse{{{{"a", {kOwned}}}}, "t"});
  EXPECT_EQ(take.send, Send::kTakeRequest);
  EXPECT_EQ(take.peer, "a");
  EXPECT_EQ(Step(unreadable, Give{"t"}).send, Send::kRefusal);
  EXPECT_EQ(Step(unreadable, ForceRemove()).write, Write::kErase);
}

TEST(OwnershipTest, AnOwnerRefusesACopyOfItsSession) {
  EXPECT_EQ(Step({{kOwned}}, Received{"t", 0}).send, Send::kRefusal);
}

TEST(OwnershipTest, ACopyWhoseSenderHasForgottenItCanBeDeleted) {
  const State arriving{{kArriving, 1, "t"}};
  EXPECT_EQ(Step(arriving, SurveyedForRemoval{{{{"a"}}}}).write, Write::kErase);
  EXPECT_EQ(Step(arriving, SurveyedForRemoval{{{}, /*is_complete=*/false}}).send, Send::kRefusal);
}

TEST(OwnershipTest, AWorkerThatHasDroppedACopyStillRefusesOneOfAnEarlierEpoch) {
  const Ownership arriving{kArriving, 3, "third"};
  const Transition dropped =
      Step({arriving}, SurveyedForSettling{{{{"a", {kOwned, 2, "second"}}}}, arriving});
  ASSERT_EQ(dropped.write, Write::kErase);
  EXPECT_TRUE(dropped.next.ownership.is_tombstone());
  EXPECT_EQ(Step(dropped.next, Received{"first", 0}).send, Send::kRefusal);
  EXPECT_EQ(Step(dropped.next, Received{"fourth", 2}).send, Send::kStored);
}

}  // namespace
}  // namespace kvrelay::ownership
