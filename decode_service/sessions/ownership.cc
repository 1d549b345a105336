#include "decode_service/sessions/ownership.h"

#include <algorithm>
#include <utility>

namespace kvrelay::ownership {
namespace {

using enum OwnershipState;

bool Contains(const std::vector<std::string>& tokens, const std::string& token) {
  return std::ranges::find(tokens, token) != tokens.end();
}

// The epoch of an arriving copy has not begun yet, and may go to another takeover.
int64_t LastBegunEpoch(const Ownership& ownership) {
  return ownership.state == kArriving ? ownership.epoch - 1 : ownership.epoch;
}

// The rules, one for each event, for a worker in one state.
class Rules {
 public:
  explicit Rules(const State& state) : state_(state), ours_(state.ownership) {}

  Transition operator()(const Use&) const {
    if (ours_.state == kOwned) return Stay(Send::kDone);
    return Stay(ours_.state == kDeleted ? Send::kNotFound : Send::kSurvey);
  }

  Transition operator()(const Change&) const {
    return ours_.state == kOwned ? Store(ours_, Send::kDone) : Stay(Send::kRefusal);
  }

  Transition operator()(const Remove&) const {
    return ours_.state == kOwned ? Delete() : DropRecord();
  }

  Transition operator()(const ForceRemove&) const {
    if (ours_.state == kUnreadable) return DropRecord();
    return Stay(ours_.state == kArriving ? Send::kSurvey : Send::kRefusal);
  }

  Transition operator()(const SurveyedForUse& event) const {
    const Survey& survey = event.survey;
    std::vector<std::string> fenced_tokens = FencedTokens(survey);
    if (HasArrived(ours_, fenced_tokens)) return Activate(Send::kDone);
    if (const Report* holder = FindHolder(survey, fenced_tokens)) {
      Transition take = Stay(Send::kTakeRequest);
      take.next.pending_token = event.new_token;
      take.peer = holder->peer;
      take.fenced_tokens = std::move(fenced_tokens);
      return take;
    }
    if (AnyoneIs(kDeleted, survey)) return Stay(Send::kNotFound);

    // A session that slips through a survey raises the epoch, so it is absent only if two surveys
    // in a row agree.
    const int64_t epoch = HighestEpoch(survey);
    if (state_.last_surveyed_epoch != epoch) {
      Transition again = Stay(Send::kSurvey);
      again.next.last_surveyed_epoch = epoch;
      return again;
    }
    if (AnyoneIs(kUnreadable, survey)) return Stay(Send::kUnreadable);
    if (!survey.is_complete) return Stay(Send::kUnreachable);
    const bool is_half_done = AnyoneIs(kArriving, survey) || AnyoneIs(kFenced, survey);
    return Stay(is_half_done ? Send::kInDoubt : Send::kNotFound);
  }

  // An arriving copy whose sender has lost its state can never be activated, only deleted.
  Transition operator()(const SurveyedForRemoval& event) const {
    const Survey& survey = event.survey;
    const std::vector<std::string> fenced_tokens = FencedTokens(survey);
    if (HasArrived(ours_, fenced_tokens)) return Delete();
    if (ours_.state != kArriving || !survey.is_complete || FindHolder(survey, fenced_tokens))
      return Stay(Send::kRefusal);
    // If another takeover has overtaken this one, the session may have slipped through the survey.
    const auto is_ahead = [this](const Report& report) {
      return LastBegunEpoch(report.ownership) >= ours_.epoch;
    };
    const bool may_live =
        std::ranges::any_of(survey.reports, is_ahead) && !AnyoneIs(kDeleted, survey);
    return may_live ? Stay(Send::kRefusal) : DropRecord();
  }

  Transition operator()(const SurveyedForSettling& event) const {
    // The answers say nothing about a takeover that began after they were given.
    if (ours_ != event.before) return Stay(Send::kRefusal);
    if (HasArrived(ours_, FencedTokens(event.survey))) return Activate(Send::kDone);
    const auto makes_ours_obsolete = [this](const Report& report) { return IsObsolete(report); };
    return std::ranges::any_of(event.survey.reports, makes_ours_obsolete) ? DropRecord()
                                                                          : Stay(Send::kRefusal);
  }

  Transition operator()(const Give& event) const {
    const bool has_arrived = HasArrived(ours_, event.fenced_tokens);
    if (ours_.state != kOwned && !has_arrived) return Stay(Send::kRefusal);
    Transition give = has_arrived ? Activate(Send::kSession) : Stay(Send::kSession);
    give.next.pending_token = event.token;
    return give;
  }

  Transition operator()(const Received& event) const {
    // A copy that this claim asked for is newer than whatever the worker has. One that a drain sent
    // may have been long on its way, and must not replace what a later takeover has left here.
    const bool is_stale = !IsPending(event.token) && ours_.epoch > event.epoch;
    if (ours_.state == kOwned || is_stale) return Stay(Send::kRefusal);
    return Store({kArriving, event.epoch + 1, event.token}, Send::kStored);
  }

  Transition operator()(const Stored& event) const {
    // The claim has kept the session unchanged since it was sent. Once that claim has ended, the
    // taker's copy may be out of date, and the taker may have dropped it.
    if (ours_.state != kOwned || !IsPending(event.token)) return Stay(Send::kRefusal);
    return Store({kFenced, ours_.epoch + 1, event.token}, Send::kFenced);
  }

  Transition operator()(const Fenced& event) const {
    if (!ours_.has_contents() || ours_.fencing_token != event.token) return Stay(Send::kRefusal);
    // A drain repeats this message until it has an answer.
    return ours_.state == kOwned ? Stay(Send::kActivated) : Activate(Send::kActivated);
  }

  Transition operator()(const Activated& event) const {
    const bool is_our_fence = ours_.state == kFenced && ours_.fencing_token == event.token;
    return is_our_fence ? DropRecord() : Stay(Send::kRefusal);
  }

 private:
  Transition Stay(Send send) const { return {send, state_}; }

  static Transition Store(Ownership next, Send send) {
    return {send, {std::move(next)}, Write::kStore};
  }

  Transition Activate(Send send) const {
    return Store({kOwned, ours_.epoch, ours_.fencing_token}, send);
  }

  Transition Delete() const { return {Send::kDone, {{kDeleted, ours_.epoch + 1}}, Write::kErase}; }

  // Erases a record that is not the session itself. The tombstone keeps the epoch, so that a
  // delayed copy of an earlier epoch is still refused.
  Transition DropRecord() const {
    const Ownership tombstone =
        ours_.state == kFenced ? ours_ : Ownership{kUnknown, LastBegunEpoch(ours_)};
    return {Send::kDone, {tombstone}, Write::kErase};
  }

  bool IsPending(const std::string& token) const {
    return !token.empty() && token == state_.pending_token;
  }

  // Whether `copy` is arriving, and its old owner has fenced itself for it.
  static bool HasArrived(const Ownership& copy, const std::vector<std::string>& fenced_tokens) {
    return copy.state == kArriving && Contains(fenced_tokens, copy.fencing_token);
  }

  // Returns the peer that owns the session, or that will as soon as it hears of a fence.
  static const Report* FindHolder(const Survey& survey,
                                  const std::vector<std::string>& fenced_tokens) {
    const Report* holder = nullptr;
    for (const Report& report : survey.reports) {
      if (report.ownership.state == kOwned || HasArrived(report.ownership, fenced_tokens))
        holder = &report;
    }
    return holder;
  }

  // Whether a peer's report shows that nobody needs this worker's fence or arriving copy any more.
  bool IsObsolete(const Report& report) const {
    const Ownership& theirs = report.ownership;
    const int64_t epoch = LastBegunEpoch(theirs);
    const bool is_owner = theirs.state == kOwned;
    // A fence is needed until its taker has become the owner. An equal epoch alone does not show
    // that, because the report may be this worker's own.
    if (ours_.state == kFenced) return epoch > ours_.epoch || (is_owner && epoch == ours_.epoch);
    // A copy will never be activated if its epoch has gone to another takeover, or if the owner's
    // claim has ended without a fence.
    return ours_.state == kArriving && (epoch >= ours_.epoch || (is_owner && !report.is_claimed));
  }

  // The three functions below count this worker as well as its peers.

  std::vector<std::string> FencedTokens(const Survey& survey) const {
    std::vector<std::string> tokens;
    for (const Report& report : survey.reports) {
      if (report.ownership.state == kFenced) tokens.push_back(report.ownership.fencing_token);
    }
    if (ours_.state == kFenced) tokens.push_back(ours_.fencing_token);
    return tokens;
  }

  bool AnyoneIs(OwnershipState state, const Survey& survey) const {
    const auto is_so = [state](const Report& report) { return report.ownership.state == state; };
    return ours_.state == state || std::ranges::any_of(survey.reports, is_so);
  }

  int64_t HighestEpoch(const Survey& survey) const {
    int64_t epoch = ours_.epoch;
    for (const Report& report : survey.reports) epoch = std::max(epoch, report.ownership.epoch);
    return epoch;
  }

  const State& state_;
  const Ownership& ours_;
};

}  // namespace

Transition Step(const State& state, const Event& event) { return std::visit(Rules(state), event); }

}  // namespace kvrelay::ownership
