#include "common/flags/command_line.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>

namespace kvrelay::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class CommandLineTest : public ::testing::Test {
 protected:
  ~CommandLineTest() override { unsetenv("KVRELAY_PAGE_SIZE"); }

  // Parses `words`, and leaves what it prints on standard error in `errors_`.
  std::optional<int> Parse(std::vector<std::string> words) {
    words.insert(words.begin(), "program");
    std::vector<char*> argv;
    for (std::string& word : words) argv.push_back(word.data());
    ::testing::internal::CaptureStderr();
    const std::optional<int> exit_code =
        command_line_.Parse(static_cast<int>(argv.size()), argv.data());
    errors_ = ::testing::internal::GetCapturedStderr();
    return exit_code;
  }

  Flag PageSizeFlag() { return IntFlag("page-size", page_size_, 1, 64, ""); }

  CommandLine command_line_{"A program"};
  const FlagGroup flags_ = command_line_.flags();
  int page_size_ = 16;
  std::string errors_;
};

TEST_F(CommandLineTest, OnlyTheLastValueCountsAndItOverridesTheEnvironment) {
  setenv("KVRELAY_PAGE_SIZE", "bad", /*overwrite=*/1);
  flags_.Add(PageSizeFlag());
  EXPECT_EQ(Parse({"--page-size", "999", "--page-size", "010"}), std::nullopt);
  EXPECT_EQ(page_size_, 10);
}

TEST_F(CommandLineTest, ABadValueInTheEnvironmentIsAUsageError) {
  setenv("KVRELAY_PAGE_SIZE", "999", /*overwrite=*/1);
  flags_.Add(PageSizeFlag());
  EXPECT_EQ(Parse({}), 2);
  EXPECT_THAT(errors_, HasSubstr(R"(--page-size: "999" is not a whole number from 1 to 64)"));
}

TEST_F(CommandLineTest, ASetterGetsEachValueAsItWasTyped) {
  std::vector<std::string> values;
  flags_.Value("--text", "TEXT", "", [&](const std::string& value) {
    values.push_back(value);
    return absl::OkStatus();
  });
  EXPECT_EQ(Parse({"--text", "{}", "--text", "", "--text", "[a,b]"}), std::nullopt);
  EXPECT_THAT(values, ElementsAre("{}", "", "[a,b]"));
}

TEST_F(CommandLineTest, OnlyTheChosenSubcommandReadsTheEnvironmentAndRuns) {
  setenv("KVRELAY_PAGE_SIZE", "bad", /*overwrite=*/1);
  flags_.Subcommand("other", "", [] { return absl::OkStatus(); }).Add(PageSizeFlag());
  flags_.Subcommand("family", "").Subcommand("chosen", "", [] {
    return absl::AbortedError("ran");
  });
  ASSERT_EQ(Parse({"family", "chosen"}), std::nullopt);
  EXPECT_EQ(command_line_.RunSubcommand(), absl::AbortedError("ran"));
}

TEST_F(CommandLineTest, ASubcommandWithoutAnActionPrintsItsHelp) {
  flags_.Subcommand("family", "").Subcommand("member", "", [] { return absl::OkStatus(); });
  EXPECT_EQ(Parse({"family"}), 2);
  EXPECT_THAT(errors_, HasSubstr("member"));
}

}  // namespace
}  // namespace kvrelay::test
