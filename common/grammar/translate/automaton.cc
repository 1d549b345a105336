#include "common/grammar/translate/automaton.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/base/json.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

absl::Status TooManyStates() {
  return InvalidArgument("it needs an automaton of more than ", kMaxAutomatonStates,
                         " states; use smaller counts or a simpler expression");
}

// Thompson's construction of all the conditions side by side. Its states are numbered.
class Nfa {
 public:
  explicit Nfa(const std::vector<RegexCondition>& conditions) {
    for (const RegexCondition& condition : conditions) {
      const int goal = NewState({});
      goals_.emplace_back(goal, condition.negated);
      starts_.push_back(Add(condition.node, goal));
    }
  }

  bool too_large() const { return states_.size() > 16 * kMaxAutomatonStates; }
  std::vector<int> Start() const { return Closure(starts_, /*at_start=*/true, /*at_end=*/false); }

  bool Accepts(const std::vector<int>& set, bool at_start) const {
    const std::vector<int> all = Closure(set, at_start, /*at_end=*/true);
    return std::all_of(goals_.begin(), goals_.end(), [&](const auto& goal) {
      return std::binary_search(all.begin(), all.end(), goal.first) != goal.second;
    });
  }

  // The sets of states that can follow `set`, each with the characters that lead to it.
  std::map<std::vector<int>, CodePointRanges> Successors(const std::vector<int>& set) const {
    constexpr char32_t kFirstSurrogate = 0xD800;
    std::set<char32_t> cuts = {0, kFirstSurrogate, 0xE000, kMaxCodePoint + 1};
    for (const int state : set) {
      for (const auto& [first, last] : states_[state].ranges) cuts.insert({first, last + 1});
    }
    const bool needs_a_match =
        std::any_of(goals_.begin(), goals_.end(), [](const auto& goal) { return !goal.second; });
    std::map<std::vector<int>, CodePointRanges> result;
    for (auto cut = cuts.begin(); *cut <= kMaxCodePoint; ++cut) {
      if (*cut >= kFirstSurrogate && *cut < 0xE000) continue;
      std::vector<int> next;
      for (const int state : set) {
        for (const auto& [first, last] : states_[state].ranges) {
          if (first <= *cut && *cut <= last) next.push_back(states_[state].next[0]);
        }
      }
      if (next.empty() && needs_a_match) continue;
      result[Closure(next, false, false)].emplace_back(*cut, *std::next(cut) - 1);
    }
    return result;
  }

 private:
  struct Node {
    RegexNode::Kind kind = RegexNode::Kind::kChoice;  // A choice moves on without a character.
    CodePointRanges ranges;
    std::vector<int> next;
  };

  int NewState(Node node) {
    states_.push_back(std::move(node));
    return static_cast<int>(states_.size()) - 1;
  }

  // Returns a state from which a match of `node` leads to `next`.
  int Add(const RegexNode& node, int next) {
    switch (node.kind) {
      case RegexNode::Kind::kSequence:
        for (auto child = node.children.rbegin(); child != node.children.rend(); ++child) {
          next = Add(*child, next);
        }
        return next;
      case RegexNode::Kind::kChoice: {
        Node choice;
        for (const RegexNode& child : node.children) choice.next.push_back(Add(child, next));
        return NewState(std::move(choice));
      }
      case RegexNode::Kind::kRepeat:
        return AddRepeat(node, next);
      default:
        return NewState({node.kind, node.ranges, {next}});
    }
  }

  int AddRepeat(const RegexNode& node, int next) {
    int first = next;
    if (node.max < 0) {
      first = NewState({.next = {next}});
      const int body = Add(node.children[0], first);
      states_[first].next.push_back(body);
    }
    for (int i = node.min; i < node.max && !too_large(); ++i) {
      first = NewState({.next = {Add(node.children[0], first), next}});
    }
    for (int i = 0; i < node.min && !too_large(); ++i) first = Add(node.children[0], first);
    return first;
  }

  // The states that `pending` reach without a character, in order, less those that only lead on.
  std::vector<int> Closure(std::vector<int> pending, bool at_start, bool at_end) const {
    std::set<int> seen;
    std::vector<int> result;
    while (!pending.empty()) {
      const int state = pending.back();
      pending.pop_back();
      if (!seen.insert(state).second) continue;
      const Node& node = states_[state];
      const bool passes = node.kind == RegexNode::Kind::kChoice ||
                          (node.kind == RegexNode::Kind::kStart && at_start) ||
                          (node.kind == RegexNode::Kind::kEnd && at_end);
      if (passes) pending.insert(pending.end(), node.next.begin(), node.next.end());
      if (!passes || node.next.empty()) result.push_back(state);
    }
    std::sort(result.begin(), result.end());
    return result;
  }

  std::vector<Node> states_;
  std::vector<int> starts_;
  std::vector<std::pair<int, bool>> goals_;  // Each with whether its condition is negated.
};

struct DfaState {
  bool accepts = false;
  std::vector<std::pair<CodePointRanges, int>> edges;
};

// The subset construction, with a count of characters beside each subset.
absl::StatusOr<std::vector<DfaState>> Determinize(const RegularLanguage& language) {
  const Nfa nfa(language.conditions);
  if (nfa.too_large()) return TooManyStates();
  // Counting goes at least to 1, because only the first state is at the start of the text.
  const int64_t max_count = std::max({language.min_length, language.max_length, int64_t{1}});
  using Key = std::pair<std::vector<int>, int64_t>;
  std::vector<Key> keys = {{nfa.Start(), 0}};
  std::map<Key, int> number_of;
  std::vector<DfaState> states;
  while (states.size() < keys.size()) {
    if (keys.size() > kMaxAutomatonStates) return TooManyStates();
    const auto [set, count] = Key(keys[states.size()]);
    DfaState& state = states.emplace_back();
    state.accepts = count >= language.min_length && nfa.Accepts(set, count == 0);
    if (count == language.max_length) continue;
    for (const auto& [next, ranges] : nfa.Successors(set)) {
      const auto [entry, is_new] =
          number_of.try_emplace({next, std::min(count + 1, max_count)}, keys.size());
      if (is_new) keys.push_back(entry->first);
      state.edges.emplace_back(ranges, entry->second);
    }
  }
  return states;
}

// Whether an accepting state can be reached from each state.
std::vector<bool> LiveStates(const std::vector<DfaState>& states) {
  std::vector<std::vector<int>> sources(states.size());
  std::vector<int> pending;
  for (int i = 0; i < states.size(); ++i) {
    for (const auto& edge : states[i].edges) sources[edge.second].push_back(i);
    if (states[i].accepts) pending.push_back(i);
  }
  std::vector<bool> live(states.size());
  while (!pending.empty()) {
    const int state = pending.back();
    pending.pop_back();
    if (!live[state]) pending.insert(pending.end(), sources[state].begin(), sources[state].end());
    live[state] = true;
  }
  return live;
}

// The expressions that spell one of `ranges` in a JSON string.
std::vector<std::string> JsonSpellings(const CodePointRanges& ranges, EbnfRules& rules) {
  CodePointRanges not_plain = ComplementOf(ranges);
  not_plain.insert(not_plain.end(), {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}});
  std::vector<std::string> escapes;
  for (const auto& [first, last] : ranges) {
    for (char32_t c = first; c <= std::min<char32_t>(last, '\\'); ++c) {
      // Of the control characters, a wide range gets only the usual ones.
      const bool usual = c == '"' || c == '\\' || c == '\n' || c == '\t' || c == '\r';
      if (!usual && (c >= ' ' || last >= ' ')) continue;
      const std::string quoted = Json(std::string(1, static_cast<char>(c))).dump();
      escapes.push_back(EbnfLiteral(quoted.substr(2, quoted.size() - 3)));
    }
  }
  std::vector<std::string> result = {EbnfClass(ComplementOf(not_plain))};
  if (!escapes.empty()) result.push_back(Cat(R"("\\" )", rules.AnyOf(escapes)));
  std::erase(result, "");
  return result;
}

}  // namespace

absl::StatusOr<std::string> WriteAutomaton(const RegularLanguage& language, TextSpelling spelling,
                                           EbnfRules& rules) {
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<DfaState> states, Determinize(language));
  const std::vector<bool> live = LiveStates(states);
  const bool is_json = spelling == TextSpelling::kJsonString;
  // A lookahead spares xgrammar trying, for each mask, the tokens that run past the end. Where
  // nothing follows, any character that hardly a token has will do.
  std::string lookahead;
  if (spelling == TextSpelling::kBeforeLineBreak) lookahead = R"( (= "\n"))";
  if (spelling == TextSpelling::kWholeAnswer) lookahead = R"( (= "\x01"))";
  const std::string end =
      spelling == TextSpelling::kBareString ? "quote" : EbnfLiteral(is_json ? "\"" : "");
  std::vector<std::string> names;
  for (const bool is_live : live) names.push_back(is_live ? rules.NewName() : "");
  for (int i = 0; i < states.size(); ++i) {
    if (!live[i]) continue;
    std::vector<std::string> alternatives;
    if (states[i].accepts) alternatives.push_back(end);
    for (const auto& [ranges, next] : states[i].edges) {
      if (!live[next]) continue;
      for (const std::string& character :
           is_json ? JsonSpellings(ranges, rules) : std::vector{EbnfClass(ranges)}) {
        alternatives.push_back(Cat(character, " ", names[next]));
      }
    }
    rules.Define(names[i], absl::StrJoin(alternatives, " | ") + lookahead);
  }
  return names[0];
}

absl::StatusOr<std::string> WriteRegex(std::string_view pattern, EbnfRules& rules,
                                       TextSpelling spelling) {
  RegularLanguage language;
  KVRELAY_ASSIGN_OR_RETURN(language.conditions, ParseRegex(pattern, RegexMatch::kWhole));
  return WriteAutomaton(language, spelling, rules);
}

}  // namespace kvrelay
