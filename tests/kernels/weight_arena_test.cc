#include "kernels/cpu/weight_arena.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <latch>
#include <set>
#include <sstream>
#include <thread>

#include "kernels/cpu/affinity.h"
#include "kernels/cpu/peer_files.h"

namespace kvrelay {
namespace {

// What /proc/self/smaps says about the mapping at an address.
struct SmapsEntry {
  explicit SmapsEntry(const void* address) {
    const auto wanted = reinterpret_cast<uintptr_t>(address);
    std::ifstream smaps("/proc/self/smaps");
    bool is_inside = false;
    for (std::string line; std::getline(smaps, line);) {
      std::istringstream fields(line);
      std::string first, skipped;
      fields >> first;
      if (!first.ends_with(':')) {
        is_inside = std::stoull(first, nullptr, 16) <= wanted &&
                    wanted < std::stoull(first.substr(first.find('-') + 1), nullptr, 16);
        if (is_inside) fields >> permissions >> skipped >> skipped >> inode;
      } else if (is_inside && (first == "AnonHugePages:" || first == "ShmemPmdMapped:")) {
        int64_t kib = 0;
        fields >> kib;
        huge_bytes += kib * 1024;
      }
    }
  }

  std::string permissions;
  ino_t inode = 0;  // Zero for private memory.
  int64_t huge_bytes = 0;
};

constexpr int kSmallMatrixBytes = 64 << 10;
constexpr int kNumSmallMatrices = 64;
constexpr int kSmallModelBytes = kSmallMatrixBytes * kNumSmallMatrices;

// Stands for a worker. Arenas in one process find each other just as those in several do.
class ArenaUser {
 public:
  explicit ArenaUser(bool is_shared = true) : arena_(pool_, is_shared) {}

  // The matrices differ from those of any test that runs beside this one.
  void Pack(int num_matrices = kNumSmallMatrices, int size_bytes = kSmallMatrixBytes) {
    for (int i = 0; i < num_matrices; ++i) {
      matrices_.push_back(arena_.Allocate(size_bytes));
      const int mark[] = {getpid(), i};
      std::memset(matrices_.back().get(), 7, kSmallMatrixBytes);
      std::memcpy(matrices_.back().get(), mark, sizeof mark);
    }
  }
  void Finish() { arena_.FinishModel(); }
  ino_t Load() {
    Pack();
    Finish();
    return inode();
  }

  std::byte* matrix(int i) const { return matrices_[i].get(); }
  std::byte& last_byte() const { return matrices_.back().get()[kSmallMatrixBytes - 1]; }
  ino_t inode(int i = 0) const { return SmapsEntry(matrix(i)).inode; }

 private:
  ThreadPool pool_{2};
  WeightArena arena_;
  std::vector<std::shared_ptr<std::byte>> matrices_;
};

std::string NameOfSlabs() {
  std::string name = "kvrelay-weights";
  for (const int node : NodesOf(AllowedCpus())) name += "-" + std::to_string(node);
  return name;
}

// A file that looks like a peer's slab, with the bytes that Load() packs.
Descriptor ImitateSlab(mode_t mode, int seals) {
  ArenaUser model(/*is_shared=*/false);
  model.Load();
  Descriptor file(memfd_create(NameOfSlabs().c_str(), MFD_ALLOW_SEALING));
  EXPECT_EQ(write(file.get(), model.matrix(0), kSmallModelBytes), kSmallModelBytes);
  EXPECT_EQ(fchmod(file.get(), mode), 0);
  EXPECT_EQ(fcntl(file.get(), F_ADD_SEALS, seals), 0);
  return file;
}

ino_t InodeOfFile(const Descriptor& file) {
  struct stat status {};
  fstat(file.get(), &status);
  return status.st_ino;
}

int64_t CountOwnDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

constexpr int kEverySeal = F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

class SharedArenaTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!SharedSlab::IsSupported()) GTEST_SKIP() << "shared memory has no huge pages here";
  }
};

TEST_F(SharedArenaTest, EqualModelsAreOneFileThatOutlivesItsMakerButNotItsLastHolder) {
  const int64_t num_descriptors = CountOwnDescriptors();
  {
    auto first = std::make_unique<ArenaUser>();
    const ino_t inode = first->Load();
    ASSERT_NE(inode, 0);
    ArenaUser second, third;
    EXPECT_EQ(second.Load(), inode);
    first.reset();
    EXPECT_EQ(second.last_byte(), std::byte{7});
    EXPECT_EQ(third.Load(), inode);
    EXPECT_EQ(CountOwnDescriptors(), num_descriptors + 2);
  }
  EXPECT_EQ(CountOwnDescriptors(), num_descriptors);
}

TEST_F(SharedArenaTest, ModelsThatDifferInOneByteKeepTheirOwn) {
  ArenaUser first, second;
  first.Load();
  second.Pack();
  second.last_byte() = std::byte{8};
  second.Finish();
  EXPECT_EQ(first.last_byte(), std::byte{7});
  EXPECT_EQ(second.last_byte(), std::byte{8});
}

TEST_F(SharedArenaTest, EverySlabIsSharedThoughADraftModelFollows) {
  ArenaUser prefill, decode;
  for (ArenaUser* user : {&prefill, &decode}) {
    user->Pack(2, 33 << 20);
    user->Finish();
  }
  decode.Load();
  EXPECT_NE(prefill.inode(0), prefill.inode(1));
  EXPECT_EQ(decode.inode(0), prefill.inode(0));
  EXPECT_EQ(decode.inode(1), prefill.inode(1));
}

TEST_F(SharedArenaTest, ArenasThatFinishTogetherAgreeOnOneFile) {
  for (int round = 0; round < 10; ++round) {
    std::vector<ArenaUser> users(3);
    std::latch all_packed(3);
    std::vector<std::jthread> threads;
    threads.reserve(users.size());
    for (ArenaUser& user : users) {
      threads.emplace_back([&] {
        user.Pack();
        all_packed.arrive_and_wait();
        user.Finish();
      });
    }
    threads.clear();
    for (const ArenaUser& user : users) ASSERT_EQ(user.inode(), users[0].inode());
  }
}

TEST_F(SharedArenaTest, SmallMatricesAreInHugePagesForTheMakerAndForOthers) {
  ArenaUser alone(/*is_shared=*/false), first, second;
  ASSERT_EQ(alone.Load(), 0);
  if (SmapsEntry(alone.matrix(0)).huge_bytes == 0) GTEST_SKIP() << "there are no huge pages";
  for (ArenaUser* user : {&first, &second}) {
    user->Load();
    EXPECT_GT(SmapsEntry(user->matrix(0)).huge_bytes, 0);  // The system may be short of some.
  }
}

TEST_F(SharedArenaTest, TheFileIsSealedAndOnlyItsUserCanReadIt) {
  ArenaUser user;
  const ino_t inode = user.Load();
  EXPECT_EQ(SmapsEntry(user.matrix(0)).permissions.substr(0, 3), "r--");
  const std::vector<Descriptor> files = OpenPeerFiles(NameOfSlabs());
  const auto file = std::ranges::find(files, inode, InodeOfFile);
  ASSERT_NE(file, files.end());
  EXPECT_EQ(fcntl(file->get(), F_GET_SEALS) & kEverySeal, kEverySeal);
  struct stat status {};
  fstat(file->get(), &status);
  EXPECT_EQ(status.st_mode & (S_IRWXG | S_IRWXO), 0);
}

TEST_F(SharedArenaTest, AnEqualFileIsUsedOnlyIfNothingCanChangeIt) {
  for (const int missing : {0, F_SEAL_WRITE, F_SEAL_SHRINK}) {
    const Descriptor file = ImitateSlab(0600, kEverySeal & ~missing);
    EXPECT_EQ(ArenaUser().Load() == InodeOfFile(file), missing == 0);
  }
}

TEST_F(SharedArenaTest, AnotherUsersFileIsNotUsed) {
  const Descriptor file = ImitateSlab(0444, kEverySeal);
  if (fchown(file.get(), geteuid() + 1, -1) != 0) GTEST_SKIP() << "needs root";
  EXPECT_NE(ArenaUser().Load(), InodeOfFile(file));
}

TEST_F(SharedArenaTest, APeerThatFrozeBeforeItsOfferStopsNobody) {
  const Descriptor claimed = ImitateSlab(0400, 0);
  ArenaUser first, second;
  EXPECT_NE(first.Load(), InodeOfFile(claimed));
  EXPECT_EQ(second.Load(), first.inode());
}

TEST_F(SharedArenaTest, ALimitOnFileSizeLeavesTheWeightsPrivate) {
  rlimit original{};
  getrlimit(RLIMIT_FSIZE, &original);
  const rlimit small{kSmallModelBytes / 2, original.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  ArenaUser user;
  EXPECT_EQ(user.Load(), 0);
  EXPECT_EQ(user.last_byte(), std::byte{7});
  setrlimit(RLIMIT_FSIZE, &original);
}

}  // namespace
}  // namespace kvrelay
