#include "tests/decode_service/migration/search.h"

#include <algorithm>
#include <deque>
#include <random>
#include <string_view>
#include <unordered_set>
#include <vector>

namespace kvrelay::test {
namespace {

// A set of fleets that keeps them in the order of their insertion.
class FleetSet {
 public:
  bool Insert(const SimulatedFleet& fleet) {
    if (index_.contains(fleet.bytes())) return false;
    index_.insert(fleets_.emplace_back(fleet).bytes());
    return true;
  }
  const std::deque<SimulatedFleet>& fleets() const { return fleets_; }

 private:
  std::deque<SimulatedFleet> fleets_;
  std::unordered_set<std::string_view> index_;
};

class Checker {
 public:
  explicit Checker(Machine machine) : machine_(machine) {}

  // Returns the rule that the fleet breaks, now or when the faults stop, or null.
  const char* Check(SimulatedFleet fleet) {
    if (const char* violation = fleet.FindViolation()) return violation;
    fleet.EndCalls();
    return recovered_.Insert(fleet) ? fleet.Recover(machine_) : nullptr;
  }

 private:
  const Machine machine_;
  FleetSet recovered_;
};

std::string Narrate(std::string violation, const FleetBounds& bounds,
                    const std::vector<Move>& history, Machine machine) {
  SimulatedFleet fleet(bounds);
  for (const Move& move : history) {
    violation += "\n  " + fleet.Describe(move);
    fleet.Make(move, machine);
  }
  return violation;
}

int WeightOf(const Move& move, const int* weights) {
  return move.write_fails ? 1 : weights[move.kind];
}

}  // namespace

SearchResult SearchAllHistories(const FleetBounds& bounds, Machine machine) {
  struct Origin {
    size_t parent;
    Move move;
  };
  FleetSet seen;
  std::deque<Origin> origins(1);
  Checker checker(machine);
  std::vector<Move> moves;
  seen.Insert(SimulatedFleet(bounds));
  for (size_t index = 0; index < seen.fleets().size(); ++index) {
    const SimulatedFleet& fleet = seen.fleets()[index];
    if (const char* violation = checker.Check(fleet)) {
      std::vector<Move> history;
      for (; index > 0; index = origins[index].parent) history.push_back(origins[index].move);
      std::ranges::reverse(history);
      return {Narrate(violation, bounds, history, machine), std::ssize(origins)};
    }
    fleet.ListMoves(moves);
    for (const Move& move : moves) {
      // The histories that never deliver a message, and the checks, already cover its loss.
      if (move.kind == Move::kLose) continue;
      SimulatedFleet next = fleet;
      if (next.Make(move, machine) && seen.Insert(next)) origins.push_back({index, move});
    }
  }
  return {"", std::ssize(origins)};
}

SearchResult SearchRandomHistories(const FleetBounds& bounds, Machine machine, int num_seeds) {
  constexpr int kMaxMoves = 400;
  SearchResult result;
  Checker checker(machine);
  std::vector<Move> moves;
  for (int seed = 0; seed < num_seeds; ++seed) {
    std::mt19937 random(seed);
    // A uniform choice would spend the faults at once, and rarely let a takeover finish. Each
    // history has its own weights, so that some are full of timeouts and others of duplicates.
    int weights[Move::kCrash + 1];
    for (int& weight : weights) weight = 4 << random() % 5;
    for (const auto kind : {Move::kDelete, Move::kCrash}) weights[kind] /= 4;
    for (const auto kind : {Move::kAnswer, Move::kAnswerSettler, Move::kDeliver})
      weights[kind] *= 8;

    SimulatedFleet fleet(bounds);
    std::vector<Move> history;
    for (int step = 0; step < kMaxMoves; ++step) {
      fleet.ListMoves(moves);
      int total = 0;
      for (const Move& move : moves) total += WeightOf(move, weights);
      if (total == 0) break;
      const Move* move = moves.data();
      for (int rest = random() % total; (rest -= WeightOf(*move, weights)) >= 0;) ++move;
      SimulatedFleet next = fleet;
      if (!next.Make(*move, machine)) continue;
      fleet = next;
      history.push_back(*move);
      ++result.num_states;
      if (const char* violation = checker.Check(fleet)) {
        result.failure =
            Narrate(violation + (", with seed " + std::to_string(seed)), bounds, history, machine);
        return result;
      }
    }
  }
  return result;
}

}  // namespace kvrelay::test
