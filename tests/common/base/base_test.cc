#include <atomic>

#include "common/base/file.h"
#include "common/base/resource_limits.h"
#include "common/base/units.h"
#include "common/base/work_queue.h"
#include "tests/support/files.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"

namespace kvrelay::test {
namespace {

TEST(UnitsTest, SizesAreReadAsPeopleAndKubernetesWriteThem) {
  EXPECT_EQ(*ParseBytes("4096"), 4096);
  EXPECT_EQ(*ParseBytes("512MiB"), 536'870'912);
  EXPECT_EQ(*ParseBytes("512mib"), 536'870'912);
  EXPECT_EQ(*ParseBytes("16Gi"), 17'179'869'184);
  EXPECT_EQ(*ParseBytes("1.5 GB"), 1'500'000'000);
  EXPECT_EQ(*ParseBytes("2k"), 2000);
}

TEST(UnitsTest, WhatIsNoSizeIsRefused) {
  for (const char* text : {"", "MiB", "-1", "nan", "inf", "1,5GB", "1 parsec", "1iB", "1e30"}) {
    EXPECT_THAT(ParseBytes(text), FailsWith("is not a size")) << text;
  }
}

TEST(UnitsTest, SizesArePrintedInBinaryUnits) {
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(3 << 19), "1.5 MiB");
}

TEST(FileTest, TextLosesItsByteOrderMark) {
  const TempDir dir;
  WriteFile(dir / "a", "\xEF\xBB\xBFhi");
  EXPECT_EQ(*ReadTextFile(dir / "a"), "hi");
  EXPECT_EQ(ReadFile(dir / "a")->size(), 5);
}

TEST(FileTest, Utf16TextWithAMarkBecomesUtf8) {
  using std::string_literals::operator""s;
  const TempDir dir;
  for (const std::string& bytes :
       {"\xFF\xFE\xE9\0\x3D\xD8\0\xDE"s, "\xFE\xFF\0\xE9\xD8\x3D\xDE\0"s}) {
    WriteFile(dir / "a", bytes);
    EXPECT_EQ(*ReadTextFile(dir / "a"), "é😀");
  }
  WriteFile(dir / "a", "\xFF\xFEh\0\x3D\xD8"s);
  EXPECT_THAT(ReadTextFile(dir / "a"), FailsWith("not valid UTF-16 at byte 4"));
  WriteFile(dir / "a", "h\0i\0"s);
  EXPECT_THAT(ReadTextFile(dir / "a"), FailsWith("without a byte order mark"));
}

TEST(FileTest, OnlyTextFromTheCommandLineMustBeValidUtf8) {
  const TempDir dir;
  WriteFile(dir / "a", "caf\xE9");
  EXPECT_EQ(*ReadTextFile(dir / "a"), "caf\xE9");
  EXPECT_THAT(ReadUserText(dir / "a"), FailsWith("a: not valid UTF-8 at byte 3"));
}

TEST(FileTest, AnErrorNamesThePathAndTheCause) {
  const TempDir dir;
  EXPECT_THAT(ReadFile(dir / "gone"), FailsWith("gone: No such file"));
  EXPECT_THAT(ReadFile(dir.path()), FailsWith("Is a directory"));
}

class ResourceLimitsTest : public ::testing::Test {
 protected:
  std::pair<int, int64_t> Limits() {
    const ResourceLimits limits = ApplyCgroupLimits({64, int64_t{256} << 30}, root_.path());
    return {limits.num_cpus, limits.memory_bytes >> 30};
  }
  const TempDir root_;
};

TEST_F(ResourceLimitsTest, TheTightestAncestorBindsUnderVersion2) {
  WriteFile(root_ / "proc/self/cgroup", "0::/pod/app\n");
  WriteFile(root_ / "sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  WriteFile(root_ / "sys/fs/cgroup/pod/memory.max", "8589934592\n");
  WriteFile(root_ / "sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
  WriteFile(root_ / "sys/fs/cgroup/pod/app/memory.max", "2147483648\n");
  EXPECT_THAT(Limits(), ::testing::Pair(2, 2));
}

TEST_F(ResourceLimitsTest, AContainersOwnMountIsReadUnderVersion1) {
  WriteFile(root_ / "proc/self/cgroup", "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n");
  WriteFile(root_ / "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  WriteFile(root_ / "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  WriteFile(root_ / "sys/fs/cgroup/memory/memory.limit_in_bytes", "4294967296\n");
  EXPECT_THAT(Limits(), ::testing::Pair(1, 4));
}

TEST_F(ResourceLimitsTest, WithoutLimitsTheMachineCounts) {
  EXPECT_THAT(Limits(), ::testing::Pair(64, 256));
  WriteFile(root_ / "proc/self/cgroup", "4:cpu:/\n3:memory:/\n");
  WriteFile(root_ / "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  WriteFile(root_ / "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  WriteFile(root_ / "sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_THAT(Limits(), ::testing::Pair(64, 256));
}

TEST(WorkQueueTest, TakesWhatItHasRoomForAndFinishesItBeforeItGoes) {
  Gate gate;
  std::atomic<int> num_run = 0;
  {
    WorkQueue queue(/*max_threads=*/2, /*max_waiting=*/3);
    const auto task = [&] {
      gate.Pass();
      ++num_run;
    };
    for (int i = 0; i < 5; ++i) EXPECT_TRUE(queue.Submit(task));
    EXPECT_FALSE(queue.Submit(task));
    gate.Open();
  }
  EXPECT_EQ(num_run, 5);
}

}  // namespace
}  // namespace kvrelay::test
