#include <cstring>

#include "common/format/state_file.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::ElementsAreArray;

// Two sequences that share their first page, of which the second has a gap.
StateLists TwoForks() {
  return {.page_tables = {{0, 1}, {0, 2}},
          .seq_lens = {3, 4},
          .tokens = {5, 6, 7, 5, 6, 8, 9},
          .positions = {{0, 3}, {0, 2}, {10, 2}},
          .next_position = {3, 20},
          .chats_json = {"", "{}"}};
}

StateManifest PagedShell() {
  return {.fingerprint = Fingerprint{"a", "b", "c", "d", "e"},
          .geometry = {.num_layers = 2,
                       .num_heads = 2,
                       .head_dim = 1,
                       .page_size = 2,
                       .dtype = DType::kF32},
          .num_pages = 3};
}

// Element i of layer l's one block is 100 l + i + 1.
void Write(const fs::path& path, const StateManifest& manifest) {
  StateFileWriter writer = StateFileWriter::Create(path, manifest).value();
  const int num_slots = manifest.num_pages * manifest.geometry.page_size;
  for (int layer = 0; layer < 2; ++layer) {
    std::vector<float> block(num_slots * 4);
    for (int i = 0; i < std::ssize(block); ++i) block[i] = static_cast<float>(100 * layer + i + 1);
    ASSERT_OK(writer.Write(layer, 0, num_slots, BytesOf(block)));
  }
  ASSERT_OK(writer.Commit());
}

StateManifest WritePaged(const fs::path& path) {
  StateManifest manifest = PagedShell();
  EXPECT_OK(SetSequences(TwoForks(), manifest));
  Write(path, manifest);
  return manifest;
}

std::vector<float> Floats(std::string_view bytes) {
  std::vector<float> values(bytes.size() / sizeof(float));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

std::vector<float> Floats(const TensorFile& file, const TensorFile::Entry& tensor) {
  std::string bytes;
  EXPECT_OK(file.Read(tensor, 0, tensor.size_bytes, bytes));
  return Floats(bytes);
}

TEST(StateFileTest, APagedFileHasTheTensorsOfTheSpecification) {
  const TempDir folder;
  const StateManifest written = WritePaged(folder / "f");
  const TensorFile file = TensorFile::Open(folder / "f").value();
  const TensorFile::Entry& values = *file.FindTensor("layers.1.v_cache");
  EXPECT_THAT(values.shape, ElementsAre(3, 2, 2, 1));
  EXPECT_THAT(Floats(file, values),
              ElementsAreArray({113, 114, 115, 116, 117, 118, 0, 0, 121, 122, 123, 124}));
  EXPECT_THAT(*file.ReadInts("kv_indptr"), ElementsAre(0, 2, 4));
  EXPECT_THAT(*file.ReadInts("kv_indices"), ElementsAre(0, 1, 0, 2));
  EXPECT_THAT(*file.ReadInts("positions"), ElementsAre(0, 3, 0, 2, 10, 2));

  const StateFile state = StateFile::Open(folder / "f").value();
  const StateSequence& second = state.manifest().sequences[1];
  EXPECT_EQ(state.manifest().fingerprint, written.fingerprint);
  EXPECT_THAT(second.tokens, ElementsAre(5, 6, 8, 9));
  EXPECT_EQ(second.positions.At(3), 11);
  EXPECT_EQ(second.positions.At(4), 20);
  EXPECT_EQ(second.chat_json, "{}");
  std::string block;
  ASSERT_OK(state.Read(0, {4, 5}, block));
  EXPECT_THAT(Floats(block), ElementsAre(9, 10, 21, 22));
}

TEST(StateFileTest, ADenseFileHasHeadsBeforeTokens) {
  const TempDir folder;
  StateManifest manifest = PagedShell();
  manifest.is_dense = true;
  manifest.num_pages = 2;
  manifest.geometry.page_size = 3;
  ASSERT_OK(SetSequences({.page_tables = {{0}, {1}}, .seq_lens = {3, 2}}, manifest));
  Write(folder / "f", manifest);
  const TensorFile file = TensorFile::Open(folder / "f").value();
  const TensorFile::Entry& keys = *file.FindTensor("layers.0.k_cache");
  EXPECT_THAT(keys.shape, ElementsAre(2, 2, 3, 1));
  EXPECT_THAT(Floats(file, keys), ElementsAreArray({1, 3, 5, 2, 4, 6, 7, 9, 0, 8, 10, 0}));
  std::string block;
  ASSERT_OK(StateFile::Open(folder / "f").value().Read(0, {2, 4}, block));
  EXPECT_THAT(Floats(block), ElementsAre(5, 6, 7, 8, 17, 18, 19, 20));
}

TEST(StateFileTest, NoTruncationOrChangedByteGoesUnnoticed) {
  const TempDir folder;
  WritePaged(folder / "f");
  const std::string good = Slurp(folder / "f");
  for (size_t i = 0; i < good.size(); ++i) {
    WriteFile(folder / "bad", good.substr(0, i));
    ASSERT_THAT(StateFile::Open(folder / "bad"), FailsWith("bad: ")) << i;
    std::string changed = good;
    changed[i] ^= 1;
    WriteFile(folder / "bad", changed);
    ASSERT_THAT(StateFile::Open(folder / "bad"), FailsWith("bad: ")) << i;
  }
}

TEST(StateFileTest, AFileThatChangesAfterItWasOpenedIsNotRead) {
  const TempDir folder;
  WritePaged(folder / "f");
  const StateFile file = StateFile::Open(folder / "f").value();
  const std::string good = Slurp(folder / "f");
  std::string changed = good, block;
  changed.back() ^= 1;
  for (const std::string& contents : {changed, good.substr(0, good.size() - 1), std::string()}) {
    WriteFile(folder / "f", contents);
    EXPECT_THAT(file.Read(1, {0, 2}, block), StatusIs(absl::StatusCode::kDataLoss, "f: "));
  }
  fs::remove(folder / "f");
  EXPECT_THAT(file.Read(1, {0, 2}, block), StatusIs(absl::StatusCode::kDataLoss, "No such file"));
  WriteFile(folder / "f", good);
  EXPECT_OK(file.Read(1, {0, 2}, block));
}

TEST(StateFileTest, OtherFilesAreRefusedByName) {
  EXPECT_THAT(StateFile::Open(SourcePath("models/tiny/model.safetensors")),
              FailsWith("not a KV state dict"));
  EXPECT_THAT(StateFile::Open(SourcePath("README.md")), FailsWith("not a safetensors file"));
  const TempDir folder;
  ASSERT_OK(TensorFileWriter::Create(folder / "f", {}, {{"format", "paged"}, {"version", "3"}})
                .value()
                ->Commit());
  EXPECT_THAT(StateFile::Open(folder / "f"), FailsWith("has version 3"));
}

TEST(StateFileTest, AnUnfinishedWriteLeavesTheOldFileAndNothingElse) {
  const TempDir folder;
  const StateManifest manifest = WritePaged(folder / "f");
  const std::string before = Slurp(folder / "f");
  EXPECT_THAT(StateFileWriter::Create(folder / "f", manifest).value().Commit(),
              FailsWith("truncated"));
  EXPECT_EQ(Slurp(folder / "f"), before);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
  EXPECT_THAT(StateFileWriter::Create(folder.path(), manifest), FailsWith("not a regular file"));
  EXPECT_THAT(StateFileWriter::Create(folder / "no/f", manifest), FailsWith("No such file"));
}

TEST(StateFileTest, ReplacingAFileKeepsItsLinksAndPermissions) {
  const TempDir folder;
  WriteFile(folder / "f", "old");
  const fs::perms private_file = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(folder / "f", private_file);
  fs::create_symlink("f", folder / "link");
  WritePaged(folder / "link");
  EXPECT_OK(StateFile::Open(folder / "f"));
  EXPECT_EQ(fs::status(folder / "f").permissions(), private_file);
}

TEST(ManifestTest, ContradictionsAreRefusedByName) {
  const auto result = [](auto change) {
    StateLists lists = TwoForks();
    StateManifest manifest = PagedShell();
    change(lists);
    return SetSequences(lists, manifest);
  };
  EXPECT_THAT(result([](StateLists& l) {
                l.page_tables[1] = {0, 3};
              }),
              FailsWith("sequence 1: a page index"));
  EXPECT_THAT(result([](StateLists& l) { l.page_tables[1] = {2, 2}; }), FailsWith("page 2 twice"));
  EXPECT_THAT(result([](StateLists& l) { l.page_tables[0] = {0}; }),
              FailsWith("1 pages of 2 for 3"));
  EXPECT_THAT(result([](StateLists& l) { l.seq_lens[0] = -1; }), FailsWith("seq_lens"));
  EXPECT_THAT(result([](StateLists& l) { l.tokens.pop_back(); }), FailsWith("tokens has 6"));
  EXPECT_THAT(result([](StateLists& l) { l.positions[2].first = 1; }), FailsWith("must ascend"));
  EXPECT_THAT(result([](StateLists& l) { l.positions[2].first = INT32_MAX; }),
              FailsWith("stay within"));
  EXPECT_THAT(result([](StateLists& l) { l.positions[0].count = 4; }),
              FailsWith("cover 4 of its 3"));
  EXPECT_THAT(result([](StateLists& l) {
                l.positions.push_back({0, 1});
              }),
              FailsWith("more tokens"));
  EXPECT_THAT(result([](StateLists& l) { l.next_position[1] = 11; }), FailsWith("must ascend"));
}

TEST(ManifestTest, TensorsTooLargeToCountAreRefused) {
  StateManifest manifest{.geometry = {1 << 14, 1 << 14, 1 << 14, 2, DType::kF32},
                         .num_pages = 1 << 28};
  EXPECT_THAT(SetSequences(TwoForks(), manifest), FailsWith("its tensors would take more than"));
}

}  // namespace
}  // namespace kvrelay::test
