#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>

#include "common/base/file.h"
#include "common/base/status.h"
#include "tests/support/child.h"
#include "tests/support/threads.h"

namespace kvrelay::test {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::Not;

// `kvrelay up` beside two scripts that stand in for the workers.
class UpTest : public ::testing::Test {
 protected:
  UpTest() {
    fs::copy_file(ProgramPath("kvrelay"), bin / "kvrelay");
    WriteWorker("prefill", "echo kvrelay-prefill ready grpc=127.0.0.1:11 http=127.0.0.1:12");
    WriteWorker("decode", "echo kvrelay-decode ready grpc=127.0.0.1:21 http=127.0.0.1:22");
  }

  void WriteWorker(const std::string& role, const std::string& action) {
    const fs::path path = bin / ("kvrelay-" + role);
    WriteFile(path, Cat("#!/bin/sh\n[ \"$1\" = --check ] && exit\n",
                        "echo \"$*\" >\"$0.arguments\"\necho $$ >\"$0.pid\"\n", action,
                        "\nexec sleep 600\n"));
    fs::permissions(path, fs::perms::owner_all);
  }

  Child Up(std::vector<std::string> flags = {}) {
    flags.insert(flags.begin(), {"up", "--model", bin.path()});
    return {bin / "kvrelay", std::move(flags)};
  }

  static bool BecomesReady(const Child& up) {
    return Eventually([&] { return up.OutputSoFar().ends_with('\n'); });
  }

  pid_t PidOf(const char* role) const {
    return std::stoi(Slurp(bin / Cat("kvrelay-", role, ".pid")));
  }

  // An orphan stays a zombie where nothing reaps it.
  bool IsGone(const char* role) const {
    const std::string stat = ReadFile(Cat("/proc/", PidOf(role), "/stat")).value_or(") Z");
    return stat.find(") Z") != std::string::npos;
  }

  TempDir bin;
};

TEST_F(UpTest, ConnectsDecodeToPrefillAndPassesTheFlagsOn) {
  const Child up = Up({"--listen", "127.0.0.1:0", "--threads", "3", "--state-dir", "kept"});
  ASSERT_TRUE(BecomesReady(up));
  EXPECT_EQ(up.OutputSoFar(), "kvrelay-decode ready grpc=127.0.0.1:21 http=127.0.0.1:22\n");
  const std::string model = "--model " + bin.path().string() + " --gpu-memory 45%";
  EXPECT_EQ(Slurp(bin / "kvrelay-prefill.arguments"),
            model + " --threads 3 --transport grpc --http 127.0.0.1:0 --listen 127.0.0.1:0\n");
  EXPECT_EQ(Slurp(bin / "kvrelay-decode.arguments"),
            model + " --listen 127.0.0.1:0 --prefill 127.0.0.1:11 --remote-prefill-min 0" +
                " --state-dir kept --threads 3 --transport grpc\n");
}

TEST_F(UpTest, SigtermStopsBothWorkersFirst) {
  Child up = Up();
  ASSERT_TRUE(BecomesReady(up));
  kill(up.pid(), SIGTERM);
  EXPECT_EQ(up.Wait().exit_code, 0);
  EXPECT_TRUE(IsGone("prefill") && IsGone("decode"));
}

TEST_F(UpTest, CtrlCIsNoFailureThoughItEndsTheWorkersToo) {
  Child up = Up();
  ASSERT_TRUE(BecomesReady(up));
  kill(-up.pid(), SIGINT);
  EXPECT_EQ(up.Wait().exit_code, 0);
  EXPECT_TRUE(IsGone("prefill") && IsGone("decode"));
}

TEST_F(UpTest, ASignalDuringStartUpStopsTheWorkerThatIsLoading) {
  WriteWorker("prefill", "kill -INT $PPID");
  EXPECT_EQ(Up().Wait().exit_code, 0);
  EXPECT_FALSE(fs::exists(bin / "kvrelay-decode.pid"));
}

TEST_F(UpTest, TheWorkersDoNotSurviveItsSigkill) {
  const Child up = Up();
  ASSERT_TRUE(BecomesReady(up));
  kill(up.pid(), SIGKILL);
  EXPECT_TRUE(Eventually([&] { return IsGone("prefill") && IsGone("decode"); }));
}

TEST_F(UpTest, FailsAndStopsPrefillWhenDecodeDies) {
  Child up = Up();
  ASSERT_TRUE(BecomesReady(up));
  kill(PidOf("decode"), SIGKILL);
  const Outcome outcome = up.Wait();
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_THAT(outcome.err, HasSubstr("kvrelay-decode was ended by signal 9"));
  EXPECT_TRUE(IsGone("prefill"));
}

TEST_F(UpTest, FailsWhenPrefillCannotStartTheFirstTime) {
  WriteWorker("prefill", "exit 3");
  const Outcome outcome = Up().Wait();
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_THAT(outcome.err, HasSubstr("kvrelay-prefill exited with status 3"));
  EXPECT_FALSE(fs::exists(bin / "kvrelay-decode.pid"));
}

TEST_F(UpTest, WaitsLongerEachTimeToRestartAPrefillWorkerThatKeepsFailing) {
  Child up = Up();
  ASSERT_TRUE(BecomesReady(up));
  WriteWorker("prefill", "echo >>\"$0.tries\"; exit 3");
  kill(PidOf("prefill"), SIGKILL);
  const auto num_tries = [&] {
    return ReadFile(bin / "kvrelay-prefill.tries").value_or("").size();
  };
  ASSERT_TRUE(Eventually([&] { return num_tries() >= 2; }));
  EXPECT_FALSE(IsGone("decode"));
  kill(up.pid(), SIGTERM);
  const Outcome outcome = up.Wait();
  EXPECT_EQ(outcome.exit_code, 0);
  EXPECT_THAT(outcome.err, HasSubstr("signal 9 (Killed); starting it again in 0 s"));
  EXPECT_THAT(outcome.err, HasSubstr("status 3; starting it again in 1 s"));
}

TEST_F(UpTest, PassesAllowAnonymousToTheDecodeWorkerAlone) {
  const Child up = Up({"--allow-anonymous"});
  ASSERT_TRUE(BecomesReady(up));
  EXPECT_THAT(Slurp(bin / "kvrelay-decode.arguments"), HasSubstr(" --allow-anonymous"));
  EXPECT_THAT(Slurp(bin / "kvrelay-prefill.arguments"), Not(HasSubstr("--allow-anonymous")));
}

TEST_F(UpTest, FailsAndStopsPrefillWhenDecodeCannotStart) {
  WriteWorker("decode", "echo port in use >&2; exit 3");
  Child up = Up();
  const Outcome outcome = up.Wait();
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_THAT(outcome.err, HasSubstr("port in use\nkvrelay: kvrelay-decode exited with status 3"));
  EXPECT_TRUE(IsGone("prefill"));
}

TEST_F(UpTest, StartsNothingWhenAWorkerOrTheModelIsMissing) {
  EXPECT_THAT(Up({"--model", bin / "typo"}).Wait().err, HasSubstr("no folder or file"));
  fs::remove(bin / "kvrelay-decode");
  EXPECT_THAT(Up().Wait().err, HasSubstr("beside kvrelay"));
  EXPECT_FALSE(fs::exists(bin / "kvrelay-prefill.pid"));
}

}  // namespace
}  // namespace kvrelay::test
