// The prefix cache's tiers in host memory and on disk, and its events.
#include <map>

#include "tests/common/engine/rig.h"
#include "tests/support/files.h"
#include "tests/support/threads.h"

namespace kvrelay::test {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFileBytes = 4096;  // A page of the chain model takes one block.

EngineOptions OnDisk(const TempDir& folder, int num_files = 1000) {
  return {.tiers = {.folder = folder.path(), .folder_bytes = num_files * kFileBytes}};
}

// Steps until the tiers' threads have let go of every page.
void SettleTiers(Rig& rig) {
  ASSERT_TRUE(Eventually([&] {
    rig.Drain();
    return std::ranges::all_of(rig.answers, &Answer::has_ended) && rig.num_held_pages() == 0;
  }));
}

// Generates one token, checks it, and returns how many tokens were cached.
int CachedTokensOf(Rig& rig, std::vector<Token> prompt, Tenant tenant = kNoTenant) {
  Request request = Generating(std::move(prompt), 1);
  request.tenant = tenant;
  const Answer& answer = *rig.TryStart(std::move(request)).value();
  SettleTiers(rig);
  ExpectRight(answer);
  return answer.last.usage.num_cached_tokens;
}

// The same on a new engine, which has written its pages when this returns.
int CachedAfterRestart(const EngineOptions& options, std::vector<Token> prompt,
                       Tenant tenant = kNoTenant) {
  Rig rig(64, nullptr, options);
  return CachedTokensOf(rig, std::move(prompt), tenant);
}

std::vector<fs::path> PageFiles(const TempDir& folder) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder.path())) {
    if (entry.path().extension() == ".kvpage") files.push_back(entry.path());
  }
  // The first page of a prefix is the newest.
  std::ranges::sort(files, std::greater(),
                    [](const fs::path& path) { return fs::last_write_time(path); });
  return files;
}

TEST(TiersTest, HostMemoryKeepsWhatThePoolHasEvicted) {
  Rig rig(12, nullptr, {.tiers = {.memory_bytes = 1 << 20}});
  EXPECT_EQ(CachedTokensOf(rig, SomeTokens(41, 1)), 0);
  EXPECT_EQ(CachedTokensOf(rig, SomeTokens(47, 2)), 0);
  EXPECT_EQ(CachedTokensOf(rig, SomeTokens(45, 1)), 40);
  EXPECT_EQ(rig.engine.stats().tiers.num_loaded_from_memory, 10);
}

TEST(TiersTest, PagesOnDiskOutliveTheEngineButServeOnlyTheirTenantAndNumerics) {
  const TempDir folder;
  EngineOptions options = OnDisk(folder);
  EXPECT_EQ(CachedAfterRestart(options, SomeTokens(21), /*tenant=*/1), 0);
  EXPECT_EQ(CachedAfterRestart(options, SomeTokens(30), 1), 20);
  EXPECT_EQ(CachedAfterRestart(options, SomeTokens(30), 1), 28);
  EXPECT_EQ(CachedAfterRestart(options, SomeTokens(30), 2), 0);
  options.numerics_id = "other";
  EXPECT_EQ(CachedAfterRestart(options, SomeTokens(30), 1), 0);
  EXPECT_EQ(fs::status(PageFiles(folder).at(0)).permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
}

TEST(TiersTest, WithASlidingWindowAPrefixIsLoadedIfItsLastWindowIsStored) {
  const TempDir folder;
  EngineOptions options = OnDisk(folder);
  options.budget.prefill_chunk = 14;
  const auto count_hits = [&](int num_pages, int num_tokens) {
    Rig rig(num_pages, nullptr, options, {.window = {10, {true, false}}});
    return CachedTokensOf(rig, SomeTokens(num_tokens));
  };
  // This pool has no room for the window pages of the whole prompt.
  EXPECT_EQ(count_hits(/*num_pages=*/30, 201), 0);
  EXPECT_LT(PageFiles(folder).size(), 50 + 15);
  EXPECT_EQ(count_hits(30, 203), 200);
  EXPECT_EQ(count_hits(30, 101), 0);
  EXPECT_EQ(count_hits(30, 130), 100);
}

TEST(TiersTest, AHybridsPrefixIsLoadedUpToItsLastIntactSnapshot) {
  const TempDir folder;
  const auto count_hits = [&](int num_tokens, int num_pages = 200) {
    Rig rig(num_pages, nullptr, OnDisk(folder), {.is_hybrid = true});
    return CachedTokensOf(rig, SomeTokens(num_tokens));
  };
  EXPECT_EQ(count_hits(300), 0);
  EXPECT_EQ(count_hits(301), 292);
  EXPECT_EQ(count_hits(280), 256);
  EXPECT_EQ(count_hits(100), 0);
  EXPECT_EQ(count_hits(100, /*num_pages=*/29), 92);  // This has room for a single state.
  const uintmax_t page_bytes = fs::file_size(PageFiles(folder).front());
  for (const fs::path& file : PageFiles(folder)) {
    if (fs::file_size(file) > page_bytes) WriteFile(file, std::string(fs::file_size(file), 'x'));
  }
  EXPECT_EQ(count_hits(301), 0);
  EXPECT_EQ(count_hits(301), 292);
}

TEST(TiersTest, RequestsThatComeAndGoGetTheRightTokensFromStoredAttachments) {
  for (const RigExtras& extras : {RigExtras{.is_hybrid = true}, {.window = {6, {true, false}}}}) {
    Rig rig(/*num_pages=*/24, nullptr,
            {.budget = {.prefill_chunk = 7}, .tiers = {.memory_bytes = 1 << 20}}, extras);
    std::mt19937 random(2);
    for (int round = 0; round < 60; ++round) {
      for (int i = 0; i < 3; ++i)
        rig.Start(SomeTokens(1 + random() % 60, random() % 4), 1 + random() % 20);
      SettleTiers(rig);
    }
    for (const Answer& answer : rig.answers) ExpectRight(answer);
    EXPECT_GT(rig.engine.stats().tiers.num_loaded_from_memory, 100);
  }
}

TEST(TiersTest, ADamagedOrForeignFileIsAMissAndIsWrittenAgain) {
  const TempDir folder;
  CachedAfterRestart(OnDisk(folder), SomeTokens(21));
  const std::vector<fs::path> files = PageFiles(folder);
  ASSERT_EQ(files.size(), 5);
  const std::string intact = Slurp(files[2]);
  std::vector<std::string> harmed = {"", intact.substr(1), intact + "x", Slurp(files[3])};
  for (size_t i = 0; i < intact.size(); i += 7) harmed.emplace_back(intact)[i] ^= 1;
  for (const std::string& contents : harmed) {
    WriteFile(files[2], contents);
    ASSERT_EQ(CachedAfterRestart(OnDisk(folder), SomeTokens(21)), 8);
    ASSERT_EQ(Slurp(files[2]), intact);
  }
}

TEST(TiersTest, AFullFolderLosesTheEndsOfItsOldestPrefixesAndNoOtherFile) {
  const TempDir folder;
  WriteFile(folder / "notes.txt", "mine");
  WriteFile(folder / "kvrelay-cache-size", "garbage, and long enough");
  const EngineOptions options = OnDisk(folder, /*num_files=*/16);
  for (const int seed : {1, 2, 1, 3}) {
    CachedAfterRestart(options, SomeTokens(25, seed));
    EXPECT_LE(PageFiles(folder).size(), 16);
  }
  const auto num_stored = [&](int seed) {
    return Rig(8, nullptr, options).engine.EstimateCachedTokens(SomeTokens(25, seed), {});
  };
  EXPECT_EQ(num_stored(1), 24);
  EXPECT_EQ(num_stored(2), 16);
  EXPECT_EQ(num_stored(3), 24);
  EXPECT_EQ(Slurp(folder / "notes.txt"), "mine");
}

TEST(TiersTest, EnginesThatShareASmallFolderGiveRightAnswersAndKeepToItsSize) {
  const TempDir folder;
  std::vector<std::jthread> engines;
  for (const bool is_contiguous : {false, true}) {
    engines.emplace_back([&folder, is_contiguous] {
      Rig rig(24, nullptr, OnDisk(folder, 40), {is_contiguous});
      std::mt19937 random(is_contiguous);
      for (int i = 0; i < 200; ++i) {
        Answer& answer = rig.Start(SomeTokens(1 + random() % 40, random() % 6), 1 + random() % 9,
                                   1 + random() % 2);
        for (int steps = random() % 8; steps > 0; --steps) rig.engine.Step();
        if (random() % 5 == 0) answer.cancel.request_stop();
        if (i % 5 == 4) SettleTiers(rig);
      }
      for (const Answer& answer : rig.answers) ExpectRight(answer);
      EXPECT_GT(rig.engine.stats().tiers.num_loaded_from_disk, 0);
      EXPECT_EQ(rig.engine.stats().tiers.num_damaged, 0);
    });
  }
  engines.clear();
  EXPECT_LE(PageFiles(folder).size(), 40);
}

TEST(TiersTest, AFolderThatCannotBeWrittenCostsOnlyTheHits) {
  const TempDir parent;
  WriteFile(parent / "file", "");
  Rig rig(16, nullptr, {.tiers = {.folder = parent / "file/cache"}});
  EXPECT_EQ(CachedTokensOf(rig, SomeTokens(21)), 0);
  EXPECT_TRUE(Eventually([&] { return rig.engine.stats().tiers.num_dropped == 5; }));
}

TEST(CacheEventsTest, ALateWatcherKnowsExactlyWhichPrefixesWouldHit) {
  std::map<PrefixKey, std::vector<Token>> prefixes;
  Rig rig(64);
  CachedTokensOf(rig, SomeTokens(30, 0));
  rig.engine.WatchCache([&](const std::vector<CacheEvent>& events) {
    for (const auto& [kind, keys, parent, tokens] : events) {
      std::vector<Token> prefix = parent ? prefixes.at(*parent) : std::vector<Token>();
      for (size_t i = 0; i < keys.size(); ++i) {
        if (kind == CacheEvent::kRemoved) {
          EXPECT_EQ(prefixes.erase(keys[i]), 1);
          continue;
        }
        prefix.insert(prefix.end(), &tokens[i * kPageSize], &tokens[i * kPageSize] + kPageSize);
        prefixes[keys[i]] = prefix;
      }
    }
  });
  ExpectRightAsRequestsComeAndGo(rig);

  EXPECT_EQ(prefixes.size(), rig.engine.stats().pages.num_cached);
  const std::vector<Token> longest = std::ranges::max_element(prefixes, {}, [](const auto& each) {
                                       return each.second.size();
                                     })->second;
  std::vector<Token> prompt = longest;
  prompt.push_back(5);
  EXPECT_EQ(CachedTokensOf(rig, prompt), longest.size());
}

}  // namespace
}  // namespace kvrelay::test
