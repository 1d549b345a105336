#include "common/format/safetensors.h"

#include <gtest/gtest.h>

#include <random>

#include "tests/support/checkpoint_copy.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

std::string Entry(std::string_view name, std::string_view dtype, std::string_view shape,
                  std::string_view offsets) {
  return Cat("\"", name, R"(": {"dtype": ")", dtype, R"(", "shape": )", shape,
             R"(, "data_offsets": )", offsets, "}");
}

std::string SoundFile() {
  return SafetensorsFile(Cat(R"({"__metadata__": {"version": "1"}, )",           //
                             Entry("matrix", "BF16", "[1, 2]", "[4, 8]"), ", ",  //
                             Entry("empty", "F32", "[0, 3]", "[4, 4]"), ", ",    //
                             Entry("scalar", "I32", "[]", "[0, 4]"), "}  "),
                         "abcdefgh");
}

TEST(SafetensorsTest, ReadsTensorsOfAnyTypeAndTheMetadata) {
  const std::string file = SoundFile();
  const absl::StatusOr<Safetensors> parsed = ParseSafetensors(file);
  ASSERT_OK(parsed);
  EXPECT_EQ(parsed->tensors, (Tensors{{"matrix", {"BF16", {1, 2}, "efgh"}},
                                      {"empty", {"F32", {0, 3}, ""}},
                                      {"scalar", {"I32", {}, "abcd"}}}));
  EXPECT_EQ(parsed->metadata.at("version"), "1");
}

TEST(SafetensorsTest, AFileCutAnywhereIsReportedAsTruncated) {
  const std::string file = SoundFile();
  for (size_t size = 0; size < file.size(); ++size) {
    EXPECT_THAT(ParseSafetensors(file.substr(0, size)), FailsWith("truncated")) << size;
  }
}

TEST(SafetensorsTest, AMalformedHeaderIsRefusedWithItsFault) {
  const std::string whole = Entry("a", "F32", "[2]", "[0, 8]");
  const std::pair<std::string, const char*> cases[] = {
      {"\"a\": ", "not valid JSON"},
      {R"("a": 3)", "tensor a: its dtype must be a string"},
      {Entry("a", "F24", "[2]", "[0, 8]"), "F24 is unknown"},
      {Entry("a", "F32", "[-2]", "[0, 8]"), "shape must be a list"},
      {Entry("a", "F32", "[2.5]", "[0, 8]"), "shape must be a list"},
      {Entry("a", "F32", "[4611686018427387906]", "[0, 8]"), "too large"},
      {Entry("a", "F32", "[3]", "[0, 8]"), "do not span the 12 bytes"},
      {Entry("a", "F32", "[2]", "[8, 0]"), "do not span"},
      {Entry("a", "F32", "[2]", "[8]"), "do not span"},
      {Entry("a", "F32", "[2]", "[18446744073709551608, 0]"), "data_offsets must be a list"},
      {Entry("a", "F32", "[1]", "[4, 8]"), "gap before tensor a"},
      {Entry("a", "F32", "[1]", "[0, 4]"), "last 4 bytes belong to no tensor"},
      {Cat(whole, ", ", Entry("b", "F32", "[1]", "[4, 8]")), "tensor b overlaps"},
      {Cat(whole, R"(, "__metadata__": {"n": 1})"), "__metadata__.n must be a string"}};
  for (const auto& [members, fault] : cases) {
    EXPECT_THAT(ParseSafetensors(SafetensorsFile(Cat("{", members, "}"), "abcdefgh")),
                FailsWith(fault));
  }
  EXPECT_THAT(ParseSafetensors(SafetensorsFile("[]", "")), FailsWith("not a JSON object"));
  EXPECT_THAT(ParseSafetensors("<!DOCTYPE html>"), FailsWith("not a safetensors file"));
}

TEST(SafetensorsTest, ADamagedFileNeverYieldsBytesFromOutsideIt) {
  std::mt19937 random(1);
  int num_accepted = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::string file = SoundFile();
    const size_t place = random() % file.size();
    file[place] = static_cast<char>(trial % 2 ? random() : '0' + random() % 10);
    const absl::StatusOr<Safetensors> parsed = ParseSafetensors(file);
    if (!parsed.ok()) continue;
    ++num_accepted;
    for (const auto& [name, tensor] : parsed->tensors) {
      EXPECT_TRUE(tensor.bytes.data() >= file.data() &&
                  tensor.bytes.data() + tensor.bytes.size() <= file.data() + file.size());
    }
  }
  EXPECT_GT(num_accepted, 0);
}

}  // namespace
}  // namespace kvrelay::test
