#include "common/format/kv_block.h"
#include "tests/decode_service/sessions/session_rig.h"
#include "tests/support/status.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

TEST(SessionImportTest, ChunksOfAnySizeFillEveryPageThatCopiesTheirSlots) {
  SessionRig rig;
  const std::string parent = rig.Create();
  std::vector<DenseSession> expected(1);
  ASSERT_EQ(rig.Turn(parent, SomeTokens(40), 0).value(),
            expected[0].Generate(SomeTokens(40), 0, {}));
  std::vector<std::string> ids = {parent};
  for (const int length : {30, 5, 18}) {
    ids.push_back(rig.Fork(parent, length));
    DenseSession fork = expected[0];
    fork.Truncate(length);
    ASSERT_EQ(rig.Turn(ids.back(), {7, 8}, 0).value(), fork.Generate({7, 8}, 0, {}));
    expected.push_back(fork);
  }
  const Exported whole = rig.Export(ids);

  for (const int chunk_slots : {1, 3, 7}) {
    Exported cut{whole.manifest};
    for (const auto& [layer, slots, bytes] : whole.blocks) {
      for (int first = slots.begin; first < slots.end; first += chunk_slots) {
        const int count = std::min(chunk_slots, slots.end - first);
        cut.blocks.push_back({layer,
                              {first, first + count},
                              SliceBlock(bytes, whole.manifest.geometry.ShapeOf(0), DType::kF32,
                                         first - slots.begin, count)});
      }
    }
    // Its larger pages hold what forks share and what they do not, so some slots go to several.
    SessionRig other({.page_size = 16});
    const std::vector<std::string> imported = other.Import(cut).value();
    for (size_t i = 0; i < imported.size(); ++i) other.ExpectHolds(imported[i], expected[i]);
  }
}

TEST(TranscriptTest, AnImportedChatMustBeShallowAndPointAtPossibleTokens) {
  const auto read = [](const std::string& first_token) {
    return Transcript::FromJson(Cat(
        R"({"messages": [{"role": "user", "content": "", "first_token": )", first_token, "}]}"));
  };
  EXPECT_EQ(read("7").value().messages[0].first_token, 7);
  for (const char* number : {"-1", "4294967296", "1e300"})
    EXPECT_THAT(read(number), FailsWith("first_token must be from 0")) << number;
  EXPECT_THAT(read(std::string(100, '[')), FailsWith("64 levels"));
  EXPECT_THAT(read(R"(0, "content_tokens": [5, 4])"), FailsWith("[begin, end]"));
  EXPECT_THAT(read(R"(0, "content_tokens": [0, 9]},
                      {"role": "user", "content": "", "content_tokens": [3, 12])"),
              FailsWith("overlap"));
}

}  // namespace
}  // namespace kvrelay::test
