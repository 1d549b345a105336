#include "common/hub/hub.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdlib>
#include <thread>

#include "common/hub/checksum.h"
#include "tests/common/hub/mock_hub.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

class HubTest : public ::testing::Test {
 protected:
  static void SetUpTestSuite() { setenv("no_proxy", "127.0.0.1", 1); }

  HubTest() {
    std::string weights;
    for (int i = 0; weights.size() < 1000; ++i) weights += Cat(1000 + i);
    mock.files = {{"config.json", "{\"a\":1}"},
                  {"tokenizer.json", "{\"b\":2}"},
                  {"chat_template.jinja", ""},
                  {"pytorch_model.bin", "unwanted"},
                  {kWeights, weights}};
    options.cache_dir = cache.path();
    options.endpoint = mock.hub.url() + "/";
    options.retry_delay = {};
  }

  absl::StatusOr<fs::path> Pull(std::string_view model = "org/model") const {
    return ResolveModel(model, options);
  }
  fs::path Repo() const { return cache / "models--org--model"; }
  fs::path Snapshot() const { return Repo() / "snapshots" / mock.commit; }
  fs::path WeightsBlob() const { return Repo() / "blobs" / mock.EtagOf(kWeights); }

  void ExpectPullGivesTheWeights() {
    const absl::StatusOr<fs::path> folder = Pull();
    ASSERT_OK(folder);
    EXPECT_EQ(Slurp(*folder / kWeights), mock.files[kWeights]);
  }

  std::vector<size_t> CdnOffsets() {
    std::vector<size_t> offsets;
    for (const MockRequest& request : mock.cdn.TakeRequests()) offsets.push_back(request.offset);
    return offsets;
  }

  TempDir cache;
  MockHub mock;
  HubOptions options;
};

TEST_F(HubTest, AnExistingFolderOrFileIsReturnedAsItIs) {
  WriteFile(cache / "w.safetensors", "");
  EXPECT_EQ(Pull(cache.path().string()).value_or(""), cache.path());
  EXPECT_EQ(Pull((cache / "w.safetensors").string()).value_or(""), cache / "w.safetensors");
}

TEST_F(HubTest, AMistypedPathIsReportedWithoutAskingTheHub) {
  for (const char* path : {"/no/such", "./typo", "../typo", "a/b/c", "typo/", "w.safetensors"}) {
    EXPECT_THAT(Pull(path), StatusIs(StatusCode::kNotFound, "no folder or file")) << path;
  }
  EXPECT_THAT(Pull("org/model@../up"), FailsWith("not a branch"));
  EXPECT_EQ(mock.hub.TakeRequests().size(), 0);
}

TEST_F(HubTest, FetchesTheNeededFilesIntoTheStandardLayout) {
  ExpectPullGivesTheWeights();
  EXPECT_EQ(Slurp(Repo() / "refs/main"), mock.commit);
  for (const char* name : {"config.json", "tokenizer.json", "chat_template.jinja", kWeights}) {
    EXPECT_EQ(fs::read_symlink(Snapshot() / name), "../../blobs/" + mock.EtagOf(name));
    EXPECT_EQ(Slurp(Snapshot() / name), mock.files[name]);
  }
  EXPECT_FALSE(fs::exists(Snapshot() / "pytorch_model.bin"));
  EXPECT_TRUE(fs::exists(Repo() / ".no_exist" / mock.commit / "generation_config.json"));
}

TEST_F(HubTest, FetchesTheTemplateForToolsIntoItsFolder) {
  constexpr const char* kName = "additional_chat_templates/tool_use.jinja";
  mock.files[kName] = "{{ tools }}";
  ASSERT_OK(Pull());
  EXPECT_EQ(fs::read_symlink(Snapshot() / kName), "../../../blobs/" + mock.EtagOf(kName));
  EXPECT_EQ(Slurp(Snapshot() / kName), mock.files[kName]);
}

TEST_F(HubTest, AllFilesComeFromTheCommitOfTheFirstAnswer) {
  ASSERT_OK(Pull("org/model@refs/pr/1"));
  EXPECT_EQ(Slurp(Repo() / "refs/refs/pr/1"), mock.commit);
  int num_unpinned = 0;
  for (const MockRequest& request : mock.hub.TakeRequests()) {
    const bool is_pinned = request.path.find(mock.commit) != std::string::npos;
    num_unpinned += request.path.starts_with("/org/") && !is_pinned;
  }
  EXPECT_EQ(num_unpinned, 1);
}

TEST_F(HubTest, AWarmStartCostsOneRequestAndAPinnedOneNone) {
  ASSERT_OK(Pull());
  mock.hub.TakeRequests();
  ASSERT_OK(Pull());
  EXPECT_EQ(mock.hub.TakeRequests().size(), 1);
  ASSERT_OK(Pull("org/model@" + mock.commit));
  EXPECT_EQ(mock.hub.TakeRequests().size(), 0);
}

TEST_F(HubTest, ANewCommitReusesUnchangedBlobs) {
  ASSERT_OK(Pull());
  mock.commit = std::string(40, 'b');
  mock.files["config.json"] = "{\"new\":1}";
  EXPECT_EQ(Pull().value_or(""), Snapshot());
  EXPECT_EQ(Slurp(Snapshot() / "config.json"), "{\"new\":1}");
  EXPECT_THAT(CdnOffsets(), ElementsAre(0));
}

TEST_F(HubTest, AFailedUpdateKeepsTheOldSnapshotInUse) {
  ASSERT_OK(Pull());
  const fs::path old_snapshot = Snapshot();
  mock.commit = std::string(40, 'b');
  mock.files[kWeights] = "newer";
  mock.cdn.Stop();
  EXPECT_EQ(Pull().value_or(""), old_snapshot);
  EXPECT_EQ(Slurp(Repo() / "refs/main"), std::string(40, 'a'));
}

TEST_F(HubTest, FetchesEachShardOnce) {
  mock.files.erase(kWeights);
  mock.files[kIndex] =
      R"({"weight_map":{"x":"1.safetensors","y":"2.safetensors","z":"1.safetensors"}})";
  mock.files["1.safetensors"] = "one";
  mock.files["2.safetensors"] = "two";
  ASSERT_OK(Pull());
  EXPECT_EQ(Slurp(Snapshot() / "2.safetensors"), "two");
  EXPECT_THAT(CdnOffsets(), ElementsAre(0, 0));

  mock.hub.TakeRequests();
  ASSERT_OK(Pull());
  EXPECT_EQ(mock.hub.TakeRequests().size(), 1);

  fs::remove(Snapshot() / "2.safetensors");
  options.offline = true;
  EXPECT_THAT(Pull(), FailsWith("lacks its 2.safetensors"));
}

TEST_F(HubTest, PyTorchWeightsAreFetchedOnlyWhereThereAreNoSafetensors) {
  mock.files.erase(kWeights);
  mock.files[kIndex] = R"({"weight_map":{"x":"1.safetensors"}})";
  mock.files["1.safetensors"] = "one";
  ASSERT_OK(Pull());
  EXPECT_FALSE(fs::exists(Snapshot() / "pytorch_model.bin"));

  mock.commit = std::string(40, 'b');
  mock.files.erase(kIndex);
  EXPECT_EQ(Pull().value_or(""), Snapshot());
  EXPECT_EQ(Slurp(Snapshot() / "pytorch_model.bin"), mock.files["pytorch_model.bin"]);
}

TEST_F(HubTest, AModelInTheOlderFormatsIsFetchedAndThenStartsWarm) {
  mock.files = {{"config.json", "{}"},
                {"vocab.json", "vocab"},
                {"merges.txt", "merges"},
                {"added_tokens.json", "added"},
                {"pytorch_model.bin.index.json", R"({"weight_map":{"x":"1.bin"}})"},
                {"1.bin", "one"}};
  ASSERT_OK(Pull());
  for (const auto& [name, contents] : mock.files) EXPECT_EQ(Slurp(Snapshot() / name), contents);
  mock.hub.TakeRequests();
  ASSERT_OK(Pull());
  EXPECT_EQ(mock.hub.TakeRequests().size(), 1);

  options.offline = true;
  EXPECT_OK(Pull());
  for (const char* name : {"merges.txt", "1.bin"}) {
    fs::remove(Snapshot() / name);
    EXPECT_THAT(Pull(), FailsWith(Cat("lacks its ", name)));
  }
}

TEST_F(HubTest, NamesFromTheServerStayInsideTheCache) {
  mock.tamper_hub = [](auto&, MockResponse& reply) { reply.headers["X-Repo-Commit"] = "../x"; };
  EXPECT_THAT(Pull(), FailsWith("no valid commit"));
  mock.tamper_hub = [](auto&, MockResponse& reply) { reply.headers["X-Linked-Etag"] = "../x"; };
  EXPECT_THAT(Pull(), FailsWith("unusable etag"));
  mock.tamper_hub = nullptr;
  mock.files.erase(kWeights);
  mock.files[kIndex] = R"({"weight_map":{"x":"../1.safetensors"}})";
  EXPECT_THAT(Pull(), FailsWith("must be the name of a file beside the index"));
  fs::remove_all(Repo());
  mock.files[kIndex] = R"({"weight_map":{"x":".."}})";
  EXPECT_THAT(Pull(), FailsWith(".., which is not a plain file name"));
}

TEST_F(HubTest, ARefusalFromWhereTheHubRedirectsNamesThatServer) {
  mock.tamper_cdn = [](auto&, MockResponse& reply) { reply = {403, {}, ""}; };
  EXPECT_THAT(Pull(), FailsWith("which answered HTTP 403; check that no proxy"));
}

TEST_F(HubTest, TheTokenGoesToTheHubButNotToWhereItRedirects) {
  options.token = "sesame";
  ASSERT_OK(Pull());
  for (const MockRequest& request : mock.hub.TakeRequests()) {
    EXPECT_EQ(request.authorization, "Bearer sesame") << request.path;
  }
  EXPECT_EQ(mock.cdn.TakeRequests().at(0).authorization, "");
}

TEST_F(HubTest, ResumesForAsLongAsEachTryAdvances) {
  mock.tamper_cdn = [](auto&, MockResponse& reply) { reply.cut_after = 180; };
  ExpectPullGivesTheWeights();
  EXPECT_THAT(CdnOffsets(), ElementsAre(0, 180, 360, 540, 720, 900));
}

TEST_F(HubTest, ResumesWhatAnEarlierRunLeft) {
  mock.tamper_cdn = [](const MockRequest& request, MockResponse& reply) {
    reply.cut_after = request.offset == 0 ? 400 : 0;
  };
  EXPECT_THAT(Pull(), StatusIs(StatusCode::kUnavailable, "cannot download model.safetensors"));
  EXPECT_THAT(CdnOffsets(), ElementsAre(0, 400, 400, 400, 400));
  EXPECT_FALSE(fs::exists(WeightsBlob()));
  mock.tamper_cdn = nullptr;
  ExpectPullGivesTheWeights();
  EXPECT_THAT(CdnOffsets(), ElementsAre(400));
}

TEST_F(HubTest, StartsAgainWhenTheServerIgnoresRanges) {
  WriteFile(WeightsBlob() += ".incomplete", mock.files[kWeights].substr(0, 400));
  mock.tamper_cdn = [&](auto&, MockResponse& reply) { reply = {200, {}, mock.files[kWeights]}; };
  ExpectPullGivesTheWeights();
  EXPECT_THAT(CdnOffsets(), ElementsAre(400));
}

TEST_F(HubTest, StartsAgainWhenTheResumedPartWasDamaged) {
  WriteFile(WeightsBlob() += ".incomplete", "junk");
  ExpectPullGivesTheWeights();
  EXPECT_THAT(CdnOffsets(), ElementsAre(4, 0));
}

TEST_F(HubTest, AStalledDownloadIsResumed) {
  options.stall_timeout = std::chrono::milliseconds(900);
  mock.tamper_cdn = [](const MockRequest& request, MockResponse& reply) {
    reply.stall = request.offset == 0;
    if (reply.stall) reply.cut_after = 100;
  };
  ExpectPullGivesTheWeights();
  EXPECT_THAT(CdnOffsets(), ::testing::Contains(100));
}

TEST_F(HubTest, WrongContentsAreNeverPublished) {
  mock.tamper_cdn = [](auto&, MockResponse& reply) { reply.body[7] ^= 1; };
  EXPECT_THAT(Pull(), StatusIs(StatusCode::kDataLoss, "checksum"));
  mock.tamper_cdn = [](auto&, MockResponse& reply) { reply.body += "x"; };
  EXPECT_THAT(Pull(), StatusIs(StatusCode::kDataLoss, "longer than its 1000 bytes"));
  mock.tamper_cdn = [](auto&, MockResponse& reply) { reply.body.pop_back(); };
  EXPECT_THAT(Pull(), FailsWith("999 of 1000 bytes"));
  EXPECT_FALSE(fs::exists(WeightsBlob()));
}

TEST_F(HubTest, ADeletedBlobIsFetchedAgain) {
  ASSERT_OK(Pull());
  fs::remove(WeightsBlob());
  ExpectPullGivesTheWeights();
}

TEST_F(HubTest, ServerErrorsAreRetriedABoundedNumberOfTimes) {
  int num_errors_left = options.max_busy_attempts + 2;
  mock.tamper_hub = [&](auto&, MockResponse& reply) {
    if (num_errors_left-- > 0) reply = {503};
  };
  EXPECT_THAT(Pull(), FailsWith("HTTP 503"));
  EXPECT_EQ(mock.hub.TakeRequests().size(), options.max_busy_attempts);
  ExpectPullGivesTheWeights();
}

TEST_F(HubTest, FetchersAtOnceDownloadTheWeightsOnce) {
  // Builds Abseil's table of messages now: TSan cannot see the packaged library guard it.
  absl::ErrnoToStatus(ENOENT, "").IgnoreError();
  std::vector<std::thread> fetchers;
  for (int i = 0; i < 4; ++i) fetchers.emplace_back([&] { ExpectPullGivesTheWeights(); });
  for (std::thread& fetcher : fetchers) fetcher.join();
  EXPECT_THAT(CdnOffsets(), ElementsAre(0));
}

TEST_F(HubTest, HonoursTheLockThatHuggingfaceHubTakes) {
  const fs::path lock = cache / ".locks/models--org--model" / (mock.EtagOf(kWeights) + ".lock");
  WriteFile(lock, "");
  const int holder = open(lock.c_str(), O_RDWR);
  ASSERT_EQ(flock(holder, LOCK_EX), 0);
  options.lock_timeout = std::chrono::milliseconds(1);
  EXPECT_THAT(Pull(), FailsWith("another process holds"));
  close(holder);
  ExpectPullGivesTheWeights();
}

TEST_F(HubTest, ACompleteSnapshotServesWhenTheHubIsUnreachable) {
  ASSERT_OK(Pull());
  mock.hub.Stop();
  ExpectPullGivesTheWeights();
  fs::remove(WeightsBlob());
  EXPECT_THAT(Pull(), StatusIs(StatusCode::kUnavailable, "cannot reach"));
}

TEST_F(HubTest, AFailingHubIsAskedOnlyOnceWhenTheCacheWouldDo) {
  ASSERT_OK(Pull());
  // As after a download of the whole repository, which notes no file as absent.
  fs::remove_all(Repo() / ".no_exist");
  mock.tamper_hub = [](auto&, MockResponse& reply) { reply = {503}; };
  for (const std::string& revision : {std::string("main"), mock.commit}) {
    mock.hub.TakeRequests();
    EXPECT_EQ(Pull("org/model@" + revision).value_or(""), Snapshot());
    EXPECT_EQ(mock.hub.TakeRequests().size(), 1) << revision;
  }
}

TEST_F(HubTest, AnUpdateIsRetriedOnceTheHubHasAnswered) {
  ASSERT_OK(Pull());
  mock.commit = std::string(40, 'b');
  int num_requests = 0;
  mock.tamper_hub = [&](auto&, MockResponse& reply) {
    if (++num_requests == 2) reply = {503};
  };
  EXPECT_EQ(Pull().value_or(""), Snapshot());
}

TEST_F(HubTest, OfflineUsesTheCacheAlone) {
  ASSERT_OK(Pull());
  mock.hub.TakeRequests();
  options.offline = true;
  ExpectPullGivesTheWeights();
  EXPECT_THAT(Pull("org/other"), FailsWith("HF_HUB_OFFLINE"));
  EXPECT_EQ(mock.hub.TakeRequests().size(), 0);
}

TEST_F(HubTest, ErrorsNameTheCause) {
  EXPECT_THAT(Pull("org/typo"), StatusIs(StatusCode::kNotFound, "org/typo: not found"));
  EXPECT_THAT(Pull("org/model@v9"), FailsWith("no branch, tag or commit \"v9\""));
  mock.files.erase(kWeights);
  mock.files.erase("pytorch_model.bin");
  EXPECT_THAT(Pull(), FailsWith("has no model.safetensors, pytorch_model.bin or index"));
  mock.tamper_hub = [](auto&, MockResponse& reply) {
    reply = {401, {{"X-Error-Code", "GatedRepo"}}};
  };
  EXPECT_THAT(Pull(), StatusIs(StatusCode::kPermissionDenied, "gated; accept its terms"));
  mock.tamper_hub = [](const MockRequest& request, MockResponse& reply) {
    reply = {307, {{"Location", request.path}}};
  };
  EXPECT_THAT(Pull(), FailsWith("redirects"));
  options.endpoint = "127.0.0.1";
  EXPECT_THAT(Pull(), FailsWith("not an http:// or https:// URL"));
}

TEST_F(HubTest, ACacheThatCannotBeWrittenIsNamed) {
  WriteFile(cache / "file", "");
  options.cache_dir = cache / "file";
  EXPECT_THAT(Pull(), FailsWith("HF_HUB_CACHE"));
}

TEST_F(HubTest, ProgressOffATerminalIsPlainLines) {
  options.progress = std::fopen((cache / "log").c_str(), "w");
  EXPECT_OK(Pull());
  std::fclose(options.progress);
  EXPECT_THAT(Slurp(cache / "log"), HasSubstr("\ndownloading model.safetensors: 100% of 1000 B"));
  EXPECT_EQ(Slurp(cache / "log").find('\r'), std::string::npos);
}

TEST(ChecksumTest, AgreesWithGitAndSha256sum) {
  const TempDir folder;
  WriteFile(folder / "f", "hello\n");
  EXPECT_OK(hub::VerifyChecksum(folder / "f", "ce013625030ba8dba906f756967f9e9ca394464a"));
  EXPECT_OK(hub::VerifyChecksum(
      folder / "f", "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03"));
  EXPECT_THAT(hub::VerifyChecksum(folder / "f", std::string(40, '0')), FailsWith("checksum"));
}

TEST(HubOptionsTest, TheMostSpecificVariableWins) {
  for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME",
                           "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"}) {
    unsetenv(name);
  }
  const auto with = [](const char* name, const fs::path& value) {
    setenv(name, value.c_str(), 1);
    return HubOptions::FromEnvironment();
  };
  const TempDir home;
  WriteFile(home / "hf/token", "from-file\n");
  EXPECT_EQ(with("HOME", home.path()).cache_dir, home / ".cache/huggingface/hub");
  EXPECT_EQ(with("XDG_CACHE_HOME", home / "x").cache_dir, home / "x/huggingface/hub");
  EXPECT_EQ(with("HF_HOME", "~/hf").cache_dir, home / "hf/hub");
  EXPECT_EQ(with("HF_HUB_CACHE", home / "c").cache_dir, home / "c");
  EXPECT_EQ(with("HF_TOKEN", "").token, "from-file");
  EXPECT_EQ(with("HF_TOKEN", "from-variable").token, "from-variable");
  EXPECT_EQ(with("HF_ENDPOINT", "http://127.0.0.1:1").endpoint, "http://127.0.0.1:1");
  EXPECT_TRUE(with("HF_HUB_OFFLINE", "Yes").offline);
  EXPECT_FALSE(with("HF_HUB_OFFLINE", "0").offline);
}

}  // namespace
}  // namespace kvrelay::test
