#include "common/format/torch/torch_file.h"

#include <gtest/gtest.h>

#include "common/format/torch/pickle.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

// tools/make_torch_fixtures.py writes these.
std::string Fixture(std::string_view name) { return Slurp(DataPath("torch") / name); }

std::string Replaced(std::string file, std::string_view from, std::string_view to) {
  return file.replace(file.find(from), from.size(), to);
}

absl::Status ReadPickle(std::string_view pickle) {
  return torch::PickleReader().Read(pickle, [](std::string_view) { return false; }).status();
}

TEST(TorchFileTest, EveryFormGivesTheTensorsThatTorchLoads) {
  const std::string expected_file = Fixture("views/expected.safetensors");
  const Safetensors expected = ParseSafetensors(expected_file).value();
  for (const char* form : {"zip", "zip64", "protocol4", "legacy", "python2"}) {
    SCOPED_TRACE(form);
    const std::string file = Fixture(Cat("views/", form, ".bin"));
    const absl::StatusOr<TorchFile> parsed = ParseTorchFile(file);
    ASSERT_OK(parsed);
    ASSERT_EQ(parsed->tensors.size(), expected.tensors.size());
    for (const auto& [name, tensor] : expected.tensors) {
      EXPECT_TRUE(parsed->tensors.at(name) == tensor) << name;
    }
  }
}

TEST(TorchFileTest, TensorsStoredRowByRowAreNotCopied) {
  const std::string file = Fixture("views/zip.bin");
  const TorchFile parsed = ParseTorchFile(file).value();
  const char* const whole = parsed.tensors.at("whole").bytes.data();
  EXPECT_EQ(parsed.tensors.at("tied").bytes.data(), whole);
  EXPECT_EQ(parsed.tensors.at("offset").bytes.data(), whole + 2 * 5 * 6 * sizeof(float));
  EXPECT_EQ(parsed.tensors.at("one_row").bytes.data(), whole + 6 * sizeof(float));
}

TEST(TorchFileTest, WhatIsNotAPlainStateDictIsRefusedByName) {
  const std::pair<const char*, const char*> cases[] = {
      {"module", "asks for torch.nn.modules.linear.Linear"},
      {"training", "entry model: it is not a tensor"},
      {"sparse", "_rebuild_sparse_tensor"},
      {"negated", "entry w: it is a negated"},
      {"expanded", "tensor w: its strides [0, 1] repeat"},
      {"compressed", "is compressed"}};
  for (const auto& [name, message] : cases) {
    EXPECT_THAT(ParseTorchFile(Fixture(Cat("refused/", name, ".bin"))), FailsWith(message));
  }
  EXPECT_THAT(ParseTorchFile("weights"), FailsWith("not a PyTorch checkpoint"));
  EXPECT_THAT(ParseTorchFile("version https://git-lfs.github.com"), FailsWith("git lfs pull"));
}

TEST(TorchFileTest, AnotherByteOrderIsRefused) {
  EXPECT_THAT(ParseTorchFile(Replaced(Fixture("views/zip.bin"), "little", "big   ")),
              FailsWith("big-endian"));
  EXPECT_THAT(ParseTorchFile(Replaced(Fixture("views/legacy.bin"), "\x88", "\x89")),  // True, False
              FailsWith("big-endian"));
}

TEST(TorchFileTest, AViewThatEndsOneElementPastItsStorageIsRefused) {
  // The offset 290 of the last ten elements becomes 291.
  EXPECT_THAT(ParseTorchFile(Replaced(Fixture("views/zip.bin"), "QM\x22\x01", "QM\x23\x01")),
              FailsWith("at offset 291 does not fit its storage of 300 elements"));
}

TEST(TorchFileTest, AFileThatIsCutAnywhereIsRefused) {
  for (const char* name : {"views/zip.bin", "views/legacy.bin"}) {
    const std::string file = Fixture(name);
    for (size_t size = 16; size < file.size(); ++size) {
      ASSERT_THAT(ParseTorchFile(file.substr(0, size)), FailsWith("truncated")) << size;
    }
  }
}

TEST(PickleTest, MalformedProgramsAreRefused) {
  for (const char* pickle : {".", "N(.", "Nt.", "N(\x85.", "h\1.", "NNa.", "}(Nu.", "N)R."}) {
    EXPECT_THAT(ReadPickle(pickle), FailsWith("malformed")) << pickle;
  }
  EXPECT_THAT(ReadPickle("(imodule\nClass\n."), FailsWith("opcode 0x69"));
}

TEST(PickleTest, DeepNestingAndCyclesNeedNoStack) {
  EXPECT_OK(ReadPickle("N" + std::string(500'000, '\x85') + "."));
  EXPECT_OK(ReadPickle("]q\1h\1a."));
}

TEST(PickleTest, WorkIsBoundedEvenWhereAShortPickleCopiesMuch) {
  EXPECT_THAT(ReadPickle(std::string(3'000'000, '(')), FailsWith("steps"));

  // A list of 2,000 pairs, and 2,000 dictionaries made of it.
  std::string pickle = "ccollections\nOrderedDict\nq\1](";
  for (int i = 0; i < 2000; ++i) pickle += "NN\x86";
  pickle += "e\x85q\2";
  for (int i = 0; i < 2000; ++i) pickle += "h\1h\2R";
  EXPECT_THAT(ReadPickle(pickle + "."), FailsWith("steps"));
}

TEST(PickleTest, ThePicklesOfALegacyFileShareOneBound) {
  // The magic number and the version each get a pile of values beneath them.
  const std::string file = Fixture("views/legacy.bin"), pile(1'100'000, 'N');
  const std::string one_pile = pile + file;
  EXPECT_OK(ParseTorchFile(one_pile));
  EXPECT_THAT(ParseTorchFile(Replaced(one_pile, ".\x80", "." + pile + "\x80")), FailsWith("steps"));
}

}  // namespace
}  // namespace kvrelay::test
