#include <gtest/gtest.h>

#include "common/format/gguf/header.h"
#include "tests/support/files.h"
#include "tests/support/gguf_file.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

// The start of a file with this many tensors and keys.
std::string GgufStart(uint64_t num_tensors, uint64_t num_keys) {
  return "GGUF" + Integer(3, 4) + Integer(num_tensors, 8) + Integer(num_keys, 8);
}

std::string Named(std::string_view name) { return Cat(Integer(name.size(), 8), name); }

std::string Vector(std::string_view name, uint64_t size, uint32_t type, uint64_t offset = 0) {
  return Named(name) + Integer(1, 4) + Integer(size, 8) + Integer(type, 4) + Integer(offset, 8);
}

TEST(GgufHeaderTest, ReadsValuesOfEverySizeAndSign) {
  const std::string file = GgufStart(0, 4) + Named("a") + Integer(1, 4) + "\xFE" + Named("b") +
                           Integer(2, 4) + "\xFE\xFF" + Named("c") + Integer(12, 4) +
                           Integer(0x3FE0000000000000, 8) + Named("d") + Integer(9, 4) +
                           Integer(7, 4) + Integer(2, 8) + Integer(1, 2);
  const gguf::Header header = gguf::ParseFile(file).value();
  Json values;
  for (const auto& [key, value] : header.metadata) values[key] = value.ToJson();
  EXPECT_EQ(values.dump(), R"({"a":-2,"b":65534,"c":0.5,"d":[1,0]})");
}

TEST(GgufHeaderTest, EveryTruncationIsReportedAsOne) {
  const std::string file = Slurp(DataPath("gguf/gemma/model.gguf"));
  int64_t data_start = std::ssize(file), end = 0;
  const gguf::Header header = gguf::ParseFile(file).value();
  for (const auto& [name, tensor] : header.tensors) {
    data_start = std::min(data_start, tensor.offset);
    end = std::max(end, tensor.offset + tensor.size_bytes);
  }
  for (int64_t size = end - 1; size >= 0; size -= size > data_start + 999 ? 999 : 3) {
    ASSERT_THAT(gguf::ParseFile(std::string_view(file).substr(0, size)),
                StatusIs(absl::StatusCode::kDataLoss, "truncated"))
        << size;
  }
  EXPECT_THAT(gguf::ParseHeader(std::string_view(file).substr(0, data_start)), IsOk());
}

// None may ask for more bytes, or a download would go on reading.
TEST(GgufHeaderTest, WhatIsAbsurdOrUnsupportedIsRefusedAtOnce) {
  const uint64_t huge = uint64_t{1} << 62;
  const std::string one_key = GgufStart(0, 1), one_tensor = GgufStart(1, 0);
  const std::pair<std::string, const char*> cases[] = {
      {"<!DOCTYPE html>", "it is not a GGUF file"},
      {"version https://git-lfs.github.com/spec/v1\n", "LFS"},
      {"GGUF" + Integer(1, 4), "GGUF version 1"},
      {"GGUF" + Integer(3 << 24, 4), "big-endian"},
      {GgufStart(huge, 0), "tensors, and the limit is 65536"},
      {GgufStart(0, huge), "keys, and the limit is 65536"},
      {one_key + Integer(huge, 8), "bytes of text"},
      {one_key + Named("\xFF"), "not valid UTF-8"},
      {one_key + Named("k") + Integer(13, 4), "key k: its type 13 is unknown"},
      {one_key + Named("k") + Integer(8, 4) + Integer(99'999'999, 8), "more than 100000000 bytes"},
      {one_key + Named("k") + Integer(9, 4) + Integer(0, 4) + Integer(huge, 8), "elements"},
      {one_key + Named("k") + Integer(9, 4) + Integer(9, 4) + Integer(1, 8), "lists of lists"},
      {one_key + Named("general.alignment") + Integer(4, 4) + Integer(0, 4), "power of two"},
      {one_tensor + Named("t") + Integer(5, 4), "5 dimensions"},
      {one_tensor + Vector("t", huge, 0), "tensor t: it claims"},
      {one_tensor + Vector("t", 0, 0), "empty or too large"},
      {one_tensor + Vector("t", 32, 0, huge), "bytes before it"},
      {one_tensor + Vector("t", 32, 12), "Q4_K needs a multiple of 256"},
      {one_tensor + Vector("t", 256, 16), "tensor t: its type IQ2_XXS is not supported"},
      {one_tensor + Vector("t", 256, 999), "its type number 999 is not supported"},
      {GgufStart(2, 0) + Vector("t", 8, 0) + Vector("t", 8, 0, 32), "the tensor t twice"},
      {GgufStart(2, 0) + Vector("t", 9, 0) + Vector("u", 8, 0, 32), "t and u overlap"}};
  for (const auto& [file, message] : cases) {
    EXPECT_THAT(gguf::ParseHeader(file), FailsWith(message));
    EXPECT_FALSE(absl::IsDataLoss(gguf::ParseHeader(file).status())) << message;
  }
}

TEST(GgufHeaderTest, ANameTellsItsSet) {
  EXPECT_THAT(gguf::SplitNames("a/m-00002-of-00002.GGUF"),
              ::testing::ElementsAre("a/m-00001-of-00002.GGUF", "a/m-00002-of-00002.GGUF"));
  EXPECT_THAT(gguf::SplitNames("m-1-of-2.gguf"), ::testing::ElementsAre("m-1-of-2.gguf"));
}

}  // namespace
}  // namespace kvrelay::test
