#include <algorithm>

#include "tests/decode_service/sessions/session_rig.h"
#include "tests/support/files.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using Code = absl::StatusCode;

// A session, and what it should hold.
struct Twin {
  Twin(SessionRig& owner, int num_tokens, unsigned seed = 1) : rig(owner), id(rig.Create()) {
    Turn(SomeTokens(num_tokens, seed), 0);
  }
  Twin(const Twin& parent, int length)
      : rig(parent.rig), id(rig.Fork(parent.id, length)), dense(parent.dense) {
    dense.Truncate(length);
  }

  void Turn(const std::vector<Token>& prompt, int count, std::optional<Window> window = {}) {
    EXPECT_EQ(rig.Turn(id, prompt, count, window).value(), dense.Generate(prompt, count, window));
  }
  void Remove(int begin, int end) {
    ASSERT_OK(rig.Edit(id, RemoveEdit({begin, end}, dense.size(), /*compacts=*/false)));
    dense.Drop(begin, end);
  }
  void Check() const { rig.ExpectHolds(id, dense); }
  std::vector<PageId> pages() const { return rig.Locate(id).pages; }

  SessionRig& rig;
  std::string id;
  DenseSession dense;
};

std::vector<fs::path> FilesIn(const TempDir& folder, const std::string& extension) {
  std::vector<fs::path> paths;
  for (const auto& entry : fs::directory_iterator(folder.path())) {
    if (entry.path().extension() == extension) paths.push_back(entry.path());
  }
  return paths;
}

void FlipLastByte(const fs::path& path) {
  std::string contents = Slurp(path);
  contents.back() ^= 1;
  WriteFile(path, contents);
}

TEST(SessionTest, ForksAroundAPageBoundaryAndTheirForksOutliveEachOtherInEveryOrder) {
  SessionRig rig({.page_size = 16});
  std::array order = {1, 2, 3, 4};
  do {
    std::vector<Twin> family;
    family.reserve(5);
    family.emplace_back(rig, 40);
    for (const int length : {15, 16, 17}) family.emplace_back(family[0], length);
    family.emplace_back(family[3], 17);
    for (int i = 0; i < 5; ++i) family[i].Turn({10 + i}, 2);

    rig.Delete(family[0].id);
    for (auto next = order.begin(); next != order.end(); ++next) {
      rig.FillFreePagesWithNan();
      std::for_each(next, order.end(), [&](int i) { family[i].Check(); });
      rig.Delete(family[*next].id);
    }
    ASSERT_EQ(rig.stats().pages.num_in_use, 0);
  } while (std::ranges::next_permutation(order).found);
}

TEST(SessionTest, AForkTakesNoPageAndComputesNothing) {
  SessionRig rig;
  const Twin parent(rig, 30);
  const EngineStats before = rig.stats();
  const Twin whole(parent, 30), part(parent, 13);
  EXPECT_EQ(rig.stats().pages.num_in_use, before.pages.num_in_use);
  EXPECT_EQ(rig.stats().totals.num_computed_tokens, before.totals.num_computed_tokens);
  EXPECT_EQ(whole.pages(), parent.pages());
  EXPECT_THAT(rig.Locate(part.id).shared_pages, SizeIs(4));
}

TEST(SessionTest, WritingOverATruncatedPageLeavesThePrefixCacheRight) {
  SessionRig rig({.num_pages = 4});
  Twin first(rig, 16);
  rig.Truncate(first.id, 14);
  first.dense.Truncate(14);
  first.Turn({7, 7}, 0);  // there is no page to copy to
  first.Check();
  Twin(rig, 16).Check();
}

TEST(SessionTest, AnAlignedWindowChangesOnlyThePageTable) {
  SessionRig rig;
  for (const bool compacts : {false, true}) {
    Twin twin(rig, 38);
    const std::vector<PageId> before = twin.pages();
    ASSERT_OK(rig.Edit(twin.id, WindowEdit({1, 2, 8}, 38, compacts)));
    twin.dense.Drop(8, 24, compacts);
    twin.Check();
    const std::vector<PageId> after = twin.pages();
    ASSERT_THAT(after, SizeIs(6));
    EXPECT_TRUE(std::equal(after.begin() + 2, after.end(), before.begin() + 6));
    EXPECT_TRUE(compacts || std::equal(after.begin(), after.begin() + 2, before.begin()));
  }
}

TEST(SessionTest, AThousandShiftsAddNoErrorAndNoPages) {
  // Room for the window alone. One rounding to f16 of a key of length 3 is under 1e-3.
  SessionRig rig({.num_pages = 4, .dtype = DType::kF16});
  Twin twin(rig, 6);
  const Window window{1, 3, 4};
  for (int turn = 0; turn < 10; ++turn) twin.Turn({9}, 401, window);
  EXPECT_GT(twin.dense.slots[0].position, 4000);
  rig.ExpectHolds(twin.id, twin.dense, /*tolerance=*/2.5e-3);
}

TEST(SessionTest, TheSinksOriginalsSurviveARestart) {
  const auto run = [](int num_starts) {
    const TempDir folder;
    std::string id, bytes;
    for (int start = 0; start < num_starts; ++start) {
      SessionRig rig({.dtype = DType::kF16, .sessions = {folder.path()}});
      if (start == 0) id = rig.Create();
      for (int turn = 0; turn < 4 / num_starts; ++turn)
        EXPECT_OK(rig.Turn(id, {9}, 30, Window{1, 2, 4}));
      bytes = rig.Export({id}).blocks[0].bytes;
    }
    return bytes;
  };
  EXPECT_EQ(run(4), run(1));
}

TEST(SessionTest, IdleSessionsGiveWayAndComeBack) {
  SessionRig rig({.num_pages = 10});
  std::vector<Twin> twins;
  twins.reserve(8);
  for (int i = 0; i < 8; ++i) {
    twins.emplace_back(rig, 30, i);
    if (i % 2 == 1) twins[i].Remove(3, 6);
  }
  EXPECT_EQ(rig.Locate(twins[0].id).residence, Residence::kTokens);
  EXPECT_EQ(rig.Locate(twins[1].id).residence, Residence::kHost);
  for (Twin& twin : twins) {
    twin.Turn({7}, 5);
    twin.Check();
  }
}

TEST(SessionTest, EditedKvStaysOutOfThePrefixCache) {
  SessionRig rig;
  Twin edited(rig, 24);
  ASSERT_OK(rig.Edit(edited.id, RemoveEdit({4, 8}, 24, /*compacts=*/true)));
  ASSERT_OK(rig.Turn(edited.id, {7, 8, 9, 10}, 0));
  Twin fresh(rig, 1);
  const std::vector<Token> tokens =
      rig.sessions().table().Find({edited.id}).value()->snapshot->tokens;
  fresh.Turn({tokens.begin() + 1, tokens.end()}, 3);
  fresh.Check();
}

TEST(SessionTest, KvThatCannotBeRebuiltIsRefusedPastTheMemoryLimit) {
  SessionRig rig({.sessions = {.memory_bytes = int64_t{30} * kSlotLayers * 2 * sizeof(Head)}});
  Twin first(rig, 22), second(rig, 22);
  first.Remove(0, 2);
  EXPECT_THAT(rig.Edit(second.id, RemoveEdit({0, 2}, 22, false)),
              StatusIs(Code::kResourceExhausted, "--session-memory"));
  second.Check();
  rig.Delete(first.id);
  second.Remove(0, 2);
}

TEST(SessionTest, BadEditsAreRefusedByName) {
  EXPECT_THAT(RemoveEdit({3, 2}, 9, false), FailsWith("not [3, 2)"));
  EXPECT_THAT(RemoveEdit({3, 10}, 9, false), FailsWith("9 tokens"));
  EXPECT_THAT(GatherEdit(std::array{4, 4}, 0, 9, false), FailsWith("must ascend"));
  EXPECT_THAT(GatherEdit(std::array{2}, 3, 9, false), FailsWith("2 comes where 3"));
  EXPECT_THAT(GatherEdit(std::array{9}, 0, 9, false), FailsWith("9 tokens"));
  EXPECT_THAT(GatherEdit({}, 10, 9, false), FailsWith("offset"));
  EXPECT_THAT(WindowEdit({1, 1, 0}, 9, false), FailsWith("frame_tokens"));
  EXPECT_THAT(WindowEdit({0, 0, 4}, 9, false), FailsWith("empty"));
}

TEST(SessionTableTest, NamesAreUniqueAndTheCountIsBounded) {
  SessionRig rig({.sessions = {.max_sessions = 3}});
  SessionTable& table = rig.sessions().table();
  const std::string id = rig.Create("a");
  EXPECT_THAT(table.Add({.name = "a"}), StatusIs(Code::kAlreadyExists, "\"a\""));
  EXPECT_THAT(table.Add({.name = "a\n"}), StatusIs(Code::kInvalidArgument, "control"));
  EXPECT_THAT(table.Add({.ttl_seconds = -1}), StatusIs(Code::kInvalidArgument, "ttl_seconds"));
  EXPECT_NE(rig.Create(), rig.Create());
  EXPECT_THAT(table.Add({}), StatusIs(Code::kResourceExhausted, "--max-sessions"));
  rig.Delete(id);
  EXPECT_THAT(table.Find({id}), StatusIs(Code::kNotFound, id));
  EXPECT_NE(rig.Create("a"), id);
}

TEST(SessionTableTest, AClaimExcludesOtherChangesAndExpiry) {
  const TempDir folder;
  SessionRig rig(
      {.sessions = {.state_dir = folder.path(), .claim_timeout = std::chrono::milliseconds(20)}});
  SessionTable& table = rig.sessions().table();
  const Twin twin(rig, 9);
  {
    SessionTable::Claim claim = table.Acquire({twin.id}, {}).value();
    Session brief = claim.session();
    brief.ttl_seconds = 0.001;
    ASSERT_OK(claim.Commit(brief));
    EXPECT_THAT(table.Acquire({twin.id}, {}), StatusIs(Code::kAborted, "busy"));
    EXPECT_OK(table.Find({twin.id}));
  }
  EXPECT_THAT(table.Find({twin.id}), StatusIs(Code::kNotFound, "expired"));
  EXPECT_TRUE(Eventually([&] { return rig.stats().pages.num_in_use == 0; }));
  EXPECT_THAT(FilesIn(folder, ".session"), IsEmpty());
}

TEST(SessionExportTest, SharedPagesAreStoredOnceAndStayShared) {
  SessionRig rig;
  const Twin parent(rig, 18);
  Twin fork(parent, 18);
  const Twin stub(parent, 6);
  fork.Turn({7, 8, 9}, 0);
  const Exported state = rig.Export({stub.id, parent.id, fork.id});
  EXPECT_THAT(state.manifest.sequences[0].pages, ElementsAre(0, 1));
  EXPECT_THAT(state.manifest.sequences[1].pages, ElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(state.manifest.sequences[2].pages, ElementsAre(0, 1, 2, 3, 5, 6));

  SessionRig other({.page_size = 8});
  const std::vector<std::string> ids = other.Import(state).value();
  EXPECT_EQ(other.stats().pages.num_in_use, 4);
  other.ExpectHolds(ids[0], stub.dense);
  other.ExpectHolds(ids[1], parent.dense);
  other.ExpectHolds(ids[2], fork.dense);
}

TEST(SessionExportTest, SessionsNeedNotFitThePoolTogether) {
  SessionRig rig({.num_pages = 8}), large;
  const Twin first(rig, 30, 1), second(rig, 31, 2);
  const Exported state = rig.Export({first.id, second.id});
  large.ExpectHolds(large.Import(state).value()[1], second.dense);
  const std::vector<std::string> ids = rig.Import(state).value();
  rig.ExpectHolds(ids[0], first.dense);
  rig.ExpectHolds(ids[1], second.dense);
}

TEST(SessionExportTest, ForksThatHaveLeftThePoolStillShare) {
  const TempDir folder;
  for (const bool is_edited : {false, true}) {
    SessionRig rig({.num_pages = 9, .sessions = {folder.path()}});
    Twin parent(rig, 30);
    if (is_edited) parent.Remove(9, 11);
    const Twin fork(parent, 24);
    rig.EvictAll();
    const Exported state = rig.Export({fork.id, parent.id});
    EXPECT_EQ(state.manifest.num_pages, is_edited ? 7 : 8);
    rig.ExpectHolds(rig.Import(state).value()[1], parent.dense);
  }
}

TEST(SessionTest, AForkOfASwappedOutSessionHasItsPart) {
  SessionRig rig;
  Twin parent(rig, 200);
  parent.Remove(0, 1);
  rig.EvictAll();
  for (const int length : {1, 64, 100, 199}) Twin(parent, length).Check();
}

TEST(SessionImportTest, PositionsNeverPassTheirLimit) {
  SessionRig rig;
  Exported state = rig.Export({rig.Create()});
  state.manifest.sequences[0].positions.Set(0, kMaxPosition - 10);
  const std::string id = rig.Import(state).value()[0];
  EXPECT_THAT(rig.Turn(id, SomeTokens(11), 0), FailsWith("would pass"));
  EXPECT_THAT(rig.Turn(id, SomeTokens(4), 20).value(), SizeIs(6));
  EXPECT_THAT(rig.Turn(id, {}, 1, Window{1, 1, 4}), FailsWith("would pass"));
  ASSERT_OK(rig.Edit(id, RemoveEdit({0, 0}, 10, /*compacts=*/true)));
  EXPECT_OK(rig.Turn(id, {5}, 3));
}

TEST(SessionImportTest, ARefusalChangesNothing) {
  SessionRig rig;
  const Twin twin(rig, 10), target(rig, 7, 2);
  const Exported good = rig.Export({twin.id});
  const auto refusal = [&](auto damage, const ImportTarget& where) {
    Exported state = good;
    damage(state);
    return rig.Import(state, where);
  };
  const ImportTarget replacing{.session_id = target.id, .replaces = true};
  EXPECT_THAT(rig.Import(good, {.session_id = target.id}),
              StatusIs(Code::kFailedPrecondition, "--replace"));
  EXPECT_THAT(refusal([](Exported& s) { s.blocks.pop_back(); }, replacing),
              StatusIs(Code::kDataLoss, "layer 1 has 0 of its 10"));
  EXPECT_THAT(refusal([](Exported& s) { s.blocks[1].layer = 0; }, replacing),
              FailsWith("out of place"));
  EXPECT_THAT(refusal([](Exported& s) { s.blocks[0].bytes += "x"; }, {}), FailsWith("wrong size"));
  EXPECT_THAT(refusal([](Exported& s) { s.manifest.fingerprint->weights = "ab"; },
                      {.trusts_geometry = true}),
              StatusIs(Code::kFailedPrecondition, "weights (it has ab"));
  EXPECT_THAT(refusal([](Exported& s) { s.manifest.fingerprint.reset(); }, {}),
              FailsWith("trust_geometry"));
  EXPECT_THAT(refusal([](Exported& s) { s.manifest.geometry.head_dim = 2; }, {}),
              FailsWith("heads of 2"));
  EXPECT_THAT(refusal([](Exported& s) { s.manifest.sequences[0].tokens[3] = 300; }, {}),
              FailsWith("id 300"));
  EXPECT_THAT(rig.Import(rig.Export({twin.id, twin.id}), {.names = {"a", "a"}}),
              FailsWith("already"));
  EXPECT_THAT(rig.sessions().table().List(), SizeIs(2));
  EXPECT_EQ(rig.stats().pages.num_in_use, 5);
  target.Check();

  ASSERT_OK(refusal([](Exported& s) { s.manifest.fingerprint.reset(); },
                    {.session_id = target.id, .trusts_geometry = true, .replaces = true}));
  rig.ExpectHolds(target.id, twin.dense);
}

TEST(StateDirTest, ForksShareAFileThatGoesWithTheLastOfThem) {
  const TempDir folder;
  SessionRig rig({.sessions = {folder.path()}});
  Twin parent(rig, 20);
  EXPECT_THAT(FilesIn(folder, ".kv"), IsEmpty());
  parent.Remove(2, 5);
  const Twin fork(parent, 12);
  rig.Delete(parent.id);
  rig.EvictAll();
  EXPECT_EQ(rig.Locate(fork.id).residence, Residence::kDisk);
  EXPECT_THAT(FilesIn(folder, ".kv"), SizeIs(1));
  fork.Check();
  rig.Delete(fork.id);
  EXPECT_TRUE(Eventually([&] { return FilesIn(folder, ".kv").empty(); }));
}

TEST(StateDirTest, AChangeThatCannotBeSavedIsNotMade) {
  const TempDir folder;
  SessionRig rig({.sessions = {folder / "state"}});
  Twin twin(rig, 9);
  fs::rename(folder / "state", folder / "away");
  EXPECT_THAT(rig.Turn(twin.id, {7}, 2), FailsWith("cannot write"));
  fs::rename(folder / "away", folder / "state");
  twin.Check();
}

TEST(StateDirTest, AnExpiredSessionThatCannotBeRemovedIsLogged) {
  const TempDir folder;
  std::string id;
  testing::internal::CaptureStderr();
  {
    SessionRig rig({.sessions = {folder.path()}});
    SessionTable& table = rig.sessions().table();
    id = rig.Create();
    {
      SessionTable::Claim claim = table.Acquire({id}, {}).value();
      Session brief = claim.session();
      brief.ttl_seconds = 0.001;
      EXPECT_OK(claim.Commit(brief));
      fs::remove(folder / (id + ".session"));
      fs::create_directories(folder / (id + ".session") / "in the way");
    }
    EXPECT_TRUE(Eventually([&] { return !table.Inspect({id}); }));
  }
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::HasSubstr(Cat("session ", id, " has expired: cannot remove")));
}

TEST(StateDirTest, DamageCostsOnlyItsOwnSessionAndNothingUnreadIsDeleted) {
  const TempDir folder;
  std::string broken_kv, broken_record, sound;
  DenseSession expected;
  {
    SessionRig rig({.sessions = {folder.path()}});
    Twin first(rig, 9);
    first.Remove(1, 2);
    FlipLastByte(FilesIn(folder, ".kv")[0]);
    Twin second(rig, 9), third(rig, 9);
    second.Remove(1, 3);
    FlipLastByte(folder / (second.id + ".session"));
    std::tie(broken_kv, broken_record, sound, expected) =
        std::tie(first.id, second.id, third.id, third.dense);
  }
  WriteFile(folder / "0123456789abcdef.kv.0123.partial", "left by a crash");
  WriteFile(folder / "notes.partial", "not ours");
  SessionRig rig({.sessions = {folder.path()}});
  rig.ExpectHolds(sound, expected);
  EXPECT_THAT(rig.Turn(broken_kv, {7}, 1), StatusIs(Code::kDataLoss, "fails its checksum"));
  EXPECT_THAT(rig.Turn(broken_record, {7}, 1), StatusIs(Code::kDataLoss, broken_record));
  EXPECT_THAT(FilesIn(folder, ".session"), SizeIs(3));
  EXPECT_THAT(FilesIn(folder, ".kv"), SizeIs(2));
  EXPECT_THAT(FilesIn(folder, ".partial"), ElementsAre(folder / "notes.partial"));
}

}  // namespace
}  // namespace kvrelay::test
