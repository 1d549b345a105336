#include <gtest/gtest.h>

#include <cstdlib>
#include <set>

#include "common/format/gguf/header.h"
#include "common/hub/hub.h"
#include "tests/common/hub/mock_hub.h"
#include "tests/support/files.h"
#include "tests/support/gguf_file.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

class GgufHubTest : public ::testing::Test {
 protected:
  static void SetUpTestSuite() { setenv("no_proxy", "127.0.0.1", 1); }

  GgufHubTest() {
    for (const char* name : {"m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m.bf16.gguf", "mmproj-F16.gguf",
                             "m-imatrix.gguf"}) {
      Add(name);
    }
    for (const int index : {0, 1}) {
      Add(Cat("Q8_0/m-Q8_0-0000", index + 1, "-of-00002.gguf"),
          {{"split.no", index}, {"split.count", 2}});
    }
    options_.cache_dir = cache_.path();
    options_.endpoint = mock_.hub.url();
    options_.retry_delay = {};
  }

  // The header takes more than one try to arrive.
  void Add(const std::string& name, const Json& metadata = Json::object(), uint32_t type = 0) {
    GgufFile file;
    file.metadata = metadata;
    file.metadata["padding"] = std::string(100'000, ' ');
    file.tensors[name] = {type, {1 << 16}, std::string(4 << 16, 'w')};
    mock_.files[name] = file.Bytes();
  }

  // The chosen file, within its snapshot.
  absl::StatusOr<std::string> Pull(std::string_view model) const {
    KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path path, ResolveModel(model, options_));
    const std::string name = path.lexically_relative(Snapshot());
    EXPECT_EQ(Slurp(path), mock_.files.at(name));
    return name;
  }

  std::filesystem::path Snapshot() const {
    return cache_ / "models--org--model/snapshots" / mock_.commit;
  }

  std::set<std::string> CachedFiles() const {
    std::set<std::string> names;
    for (const auto& [name, contents] : mock_.files) {
      if (std::filesystem::exists(Snapshot() / name)) names.insert(name);
    }
    return names;
  }

  TempDir cache_;
  MockHub mock_;
  HubOptions options_;
};

TEST_F(GgufHubTest, OnlyTheChosenFileIsFetchedAndLaterStartsNeedNoHub) {
  EXPECT_EQ(Pull("org/model:Q4_K_M").value_or(""), "m-Q4_K_M.gguf");
  EXPECT_THAT(CachedFiles(), ElementsAre("m-Q4_K_M.gguf"));
  mock_.cdn.TakeRequests();
  EXPECT_EQ(Pull("org/model:Q4_K_M").value_or(""), "m-Q4_K_M.gguf");
  EXPECT_THAT(mock_.cdn.TakeRequests(), IsEmpty());
  mock_.hub.Stop();
  EXPECT_EQ(Pull("org/model:Q4_K_M").value_or(""), "m-Q4_K_M.gguf");
  options_.offline = true;
  EXPECT_EQ(Pull("org/model:Q4_K_M").value_or(""), "m-Q4_K_M.gguf");
  EXPECT_THAT(Pull("org/model:Q8_0"), FailsWith("the cache lacks its GGUF file for Q8_0"));
}

TEST_F(GgufHubTest, ATagMayBeInAnyCaseOrAFileNameAndMayHaveARevision) {
  EXPECT_EQ(Pull("org/model:BF16").value_or(""), "m.bf16.gguf");
  EXPECT_EQ(Pull("org/model:ud-q4_k_xl@main").value_or(""), "m-UD-Q4_K_XL.gguf");
  EXPECT_EQ(Pull(Cat("org/model@", mock_.commit, ":m-Q4_K_M.gguf")).value_or(""), "m-Q4_K_M.gguf");
  Add("m-Q6_K-imatrix.gguf");
  EXPECT_EQ(Pull("org/model:Q6_K").value_or(""), "m-Q6_K-imatrix.gguf");
  EXPECT_THAT(Pull("org/model:"), FailsWith("is not a GGUF type"));
  EXPECT_THAT(Pull("org/model:../x"), FailsWith("is not a GGUF type"));
  EXPECT_THAT(Pull("models/typo.gguf"), FailsWith("there is no folder or file"));
}

TEST_F(GgufHubTest, AllFilesOfASplitModelAreFetchedAndALostOneIsFetchedAgain) {
  const std::string first = "Q8_0/m-Q8_0-00001-of-00002.gguf";
  const std::string second = "Q8_0/m-Q8_0-00002-of-00002.gguf";
  for (int start = 0; start < 2; ++start) {
    EXPECT_EQ(Pull("org/model:Q8_0").value_or(""), first);
    EXPECT_THAT(CachedFiles(), ElementsAre(first, second));
    std::filesystem::remove(Snapshot() / second);
  }
  mock_.files.erase(second);
  EXPECT_THAT(Pull("org/model:Q8_0"), FailsWith("so the model is incomplete"));
}

TEST_F(GgufHubTest, AnUnknownMissingOrAmbiguousTagListsWhatThereIs) {
  const std::string tags = "one of Q4_K_M, Q8_0, UD-Q4_K_XL, bf16";
  EXPECT_THAT(Pull("org/model:F16"), FailsWith("no GGUF file for F16; choose " + tags));
  EXPECT_THAT(Pull("org/model"), FailsWith("add a colon and " + tags));
  Add("other-Q4_K_M.gguf");
  EXPECT_THAT(Pull("org/model:Q4_K_M"), FailsWith("one of m-Q4_K_M.gguf, other-Q4_K_M.gguf"));
  mock_.files = {{"config.json", "{}"}, {"../escape-Q4_K_M.gguf", ""}};
  EXPECT_THAT(Pull("org/model:Q4_K_M"), FailsWith("it has no GGUF model; leave out :Q4_K_M"));
}

TEST_F(GgufHubTest, AModelThatCannotBeServedIsRefusedByItsHeadersAlone) {
  Add("Q8_0/m-Q8_0-00002-of-00002.gguf", {{"split.no", 1}, {"split.count", 2}}, /*type=*/21);
  // The weights would never arrive.
  mock_.tamper_cdn = [](const MockRequest&, MockResponse& response) {
    response.cut_after = 250'000;
  };
  EXPECT_THAT(Pull("org/model:Q8_0"), FailsWith("its type IQ3_S is not supported"));
  options_.check_gguf_header = [](const std::string& name, const gguf::Header& header) {
    return InvalidArgument(name, " has ", header.tensors.size(), " tensor");
  };
  EXPECT_THAT(Pull("org/model:Q4_K_M"), FailsWith("m-Q4_K_M.gguf has 1 tensor"));
  EXPECT_THAT(CachedFiles(), IsEmpty());
}

}  // namespace
}  // namespace kvrelay::test
