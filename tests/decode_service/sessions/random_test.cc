// Random operations on sessions, in a pool too small for them, against plain lists.
#include <map>
#include <random>

#include "tests/decode_service/sessions/session_rig.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

constexpr int kMaxLength = 44;
constexpr int kMaxSessions = 5;

// Owns some sessions, and knows what each should hold.
class Player {
 public:
  explicit Player(int seed) : random_(seed) {}

  void Play(SessionRig& rig) {
    if (expected_.empty()) Add(rig.Create());
    const std::string id = ids_[Upto(std::ssize(ids_) - 1)];
    DenseSession& dense = expected_[id];
    const int choice = Upto(11);
    if (choice < 4) return Turn(rig, id, dense);
    if (choice < 7 && rig.is_hybrid()) {
      EXPECT_TRUE(absl::IsFailedPrecondition(
          rig.Edit(id, RemoveEdit({0, dense.size() / 2}, dense.size(), /*compacts=*/false))));
      return Turn(rig, id, dense);
    }
    if (choice == 4) return Remove(rig, id, dense);
    if (choice == 5) return Gather(rig, id, dense);
    if (choice == 6) return Window(rig, id, dense);
    const int length = Upto(1) == 0 ? dense.size() : Upto(dense.size());
    if (choice == 7) {
      rig.Truncate(id, length);
      dense.Truncate(length);
    } else if (std::ssize(expected_) >= kMaxSessions) {
      rig.Delete(id);
      expected_.erase(id);
      std::erase(ids_, id);
    } else if (choice < 11) {
      (Add(rig.Fork(id, length)) = dense).Truncate(length);
    } else {
      Copy(rig, id);
    }
  }

  // All of them, so that an edit that reached a parent or a fork shows.
  void Check(SessionRig& rig) const {
    for (const auto& [id, dense] : expected_) rig.ExpectHolds(id, dense);
  }

 private:
  int Upto(int last) { return std::uniform_int_distribution(0, last)(random_); }

  DenseSession& Add(const std::string& id) { return expected_[ids_.emplace_back(id)]; }

  void Turn(SessionRig& rig, const std::string& id, DenseSession& dense) {
    std::optional<kvrelay::Window> window;
    if (Upto(3) == 0 && !rig.is_hybrid()) window = {Upto(2), 1 + Upto(3), 1 + Upto(4)};
    const int room = window ? 30 : std::min(20, kMaxLength - dense.size());
    const int count = Upto(room / 2);
    // Few different tokens, so that sessions meet in the prefix cache.
    std::vector<Token> prompt(Upto(room - count));
    for (Token& token : prompt) token = 5 + Upto(7) / 7;
    if (prompt.empty() && (count == 0 || dense.size() == 0)) return;
    EXPECT_EQ(rig.Turn(id, prompt, count, window).value(), dense.Generate(prompt, count, window));
  }

  void Remove(SessionRig& rig, const std::string& id, DenseSession& dense) {
    const int step = Upto(1) == 0 ? 1 : 4;
    const int end = Upto(dense.size()) / step * step, begin = Upto(end) / step * step;
    const bool compacts = Upto(1) == 0;
    ASSERT_OK(rig.Edit(id, RemoveEdit({begin, end}, dense.size(), compacts)));
    dense.Drop(begin, end);
    if (compacts) dense.Compact();
  }

  void Gather(SessionRig& rig, const std::string& id, DenseSession& dense) {
    const int size = dense.size(), offset = Upto(size);
    std::vector<int> indices;
    for (int index = size - 1; index >= offset; --index) {
      if (Upto(3) == 0) {
        dense.Drop(index, index + 1);
      } else {
        indices.insert(indices.begin(), index);
      }
    }
    const bool compacts = Upto(1) == 0;
    ASSERT_OK(rig.Edit(id, GatherEdit(indices, offset, size, compacts)));
    if (compacts) dense.Compact();
  }

  void Window(SessionRig& rig, const std::string& id, DenseSession& dense) {
    const int sink = 1 + Upto(1), recent = Upto(3), frame = 1 + Upto(4);
    const bool compacts = Upto(1) == 0;
    ASSERT_OK(rig.Edit(id, WindowEdit({sink, recent, frame}, dense.size(), compacts)));
    while (dense.size() > (sink + recent) * frame) {
      dense.Drop(sink * frame, std::min((sink + 1) * frame, dense.size()), compacts);
    }
  }

  // Through a state dict of another shape, beside a fork that shares some of its pages.
  void Copy(SessionRig& rig, const std::string& id) {
    const int length = Upto(std::min(8, expected_[id].size()));
    const std::string fork = rig.Fork(id, length);
    ExportFormat format{.is_dense = Upto(2) == 0};
    if (!format.is_dense) format.page_size = 1 + Upto(8);
    const std::vector<std::string> ids = rig.Import(rig.Export({fork, id}, format)).value();
    rig.Delete(fork);
    (Add(ids[0]) = expected_[id]).Truncate(length);
    Add(ids[1]) = expected_[id];
  }

  std::mt19937 random_;
  std::map<std::string, DenseSession> expected_;
  std::vector<std::string> ids_;  // oldest first, since the ids themselves are not seeded
};

TEST(RandomSessionTest, OperationsMatchPlainLists) {
  for (int seed = 0; seed < 45; ++seed) {
    const int page_size = seed % 3 == 0 ? 3 : 4;
    SessionRig rig({.num_pages = (seed % 2 == 0 ? 56 : 200) / page_size,
                    .page_size = page_size,
                    .is_contiguous = seed % 5 >= 3,
                    .is_hybrid = seed >= 20 && seed < 30,
                    .frees_window_pages = seed >= 30});
    Player player(seed);
    for (int step = 0; step < 150 && !HasFailure(); ++step) {
      SCOPED_TRACE(Cat("seed ", seed, ", step ", step));
      rig.FillFreePagesWithNan();
      player.Play(rig);
      player.Check(rig);
    }
  }
}

TEST(RandomSessionTest, ASinkThatIsRunAgainKeepsItsNewKvWhenTheWindowMoves) {
  SessionRig rig({.num_pages = 16});
  const std::string id = rig.Create();
  DenseSession dense;
  const auto turn = [&](const std::vector<Token>& prompt, int count, std::optional<Window> window) {
    EXPECT_EQ(rig.Turn(id, prompt, count, window).value(), dense.Generate(prompt, count, window));
  };
  const Window window{1, 1, 2};
  turn({5, 6, 7}, 6, window);
  rig.Truncate(id, 2);
  dense.Truncate(2);
  turn({}, 6, window);
  rig.ExpectHolds(id, dense);
}

void PlayThroughRestarts(bool is_hybrid, bool frees_window_pages = false) {
  const TempDir folder;
  Player player(1);
  for (int start = 0; start < 12 && !::testing::Test::HasFailure(); ++start) {
    SCOPED_TRACE(Cat("start ", start));
    const int page_size = 2 + start % 4;
    SessionRig rig({.num_pages = 70 / page_size,
                    .page_size = page_size,
                    .sessions = {folder.path()},
                    .is_hybrid = is_hybrid,
                    .frees_window_pages = frees_window_pages});
    for (int step = 0; step < 12 && !::testing::Test::HasFailure(); ++step) {
      player.Check(rig);
      player.Play(rig);
    }
  }
}

TEST(RandomSessionTest, SessionsComeThroughRestartsWithOtherPageSizes) {
  for (const bool is_hybrid : {false, true}) PlayThroughRestarts(is_hybrid);
  PlayThroughRestarts(/*is_hybrid=*/false, /*frees_window_pages=*/true);
}

void PlayManyAtOnce(const RigOptions& options) {
  SessionRig rig(options);
  std::vector<std::jthread> threads;
  threads.reserve(6);
  for (int seed = 0; seed < 6; ++seed) {
    threads.emplace_back([&rig, seed] {
      Player player(100 + seed);
      for (int step = 1; step <= 300 && !::testing::Test::HasFailure(); ++step) {
        player.Play(rig);
        if (step % 20 == 0) player.Check(rig);
      }
    });
  }
}

TEST(RandomSessionTest, ManyAtOncePreemptEachOtherAndSwapOut) {
  for (const bool is_contiguous : {false, true}) {
    PlayManyAtOnce({.num_pages = 16, .is_contiguous = is_contiguous});
    PlayManyAtOnce({.num_pages = 20, .is_contiguous = is_contiguous, .is_hybrid = true});
    PlayManyAtOnce({.num_pages = 16, .is_contiguous = is_contiguous, .frees_window_pages = true});
  }
}

}  // namespace
}  // namespace kvrelay::test
