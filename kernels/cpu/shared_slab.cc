#include "kernels/cpu/shared_slab.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <fstream>
#include <new>
#include <random>
#include <thread>
#include <utility>

#include "kernels/cpu/peer_files.h"

namespace kvrelay {
namespace {

constexpr int kMadviseCollapse = 25;  // MADV_COLLAPSE of Linux 6.1, which older headers lack.

// A file with these seals is on offer. Nobody can change it, or take its pages away.
constexpr int kOfferSeals = F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

// A file's mode tells peers whether its holder has a claim, that is, may be about to offer it.
constexpr mode_t kUnclaimedMode = S_IRUSR | S_IWUSR;
constexpr mode_t kClaimedMode = S_IRUSR;

// A claim lasts for a few milliseconds, unless its holder is frozen.
constexpr int kMaxClaimAttempts = 30;
constexpr int kMaxBackOffMicros = 20'000;

int64_t WholeHugePages(int64_t size_bytes) {
  return (size_bytes + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
}

// Returns 0 or an errno. This works even where shmem_enabled is "never", as it is by default.
int CollapseIntoHugePages(std::byte* data, int64_t size_bytes) {
  int error = EAGAIN;
  for (int attempt = 0; attempt < 3 && error == EAGAIN; ++attempt) {
    error = madvise(data, size_bytes, kMadviseCollapse) == 0 ? 0 : errno;
  }
  return error;
}

// The word in brackets in a file such as "always [madvise] never". "never" if there is no file.
std::string HugePageSetting(const std::string& name) {
  std::ifstream file("/sys/kernel/mm/transparent_hugepage/" + name);
  for (std::string word; file >> word;) {
    if (word.starts_with('[')) return word.substr(1, word.size() - 2);
  }
  return "never";
}

}  // namespace

bool SharedSlab::IsSupported() {
  const std::unique_ptr<SharedSlab> trial = Create("kvrelay-trial", kHugePageBytes);
  if (!trial || !ReopenReadOnly(trial->file_)) return false;
  if (HugePageSetting("enabled") == "never") return true;
  const std::string for_files = HugePageSetting("shmem_enabled");
  if (for_files != "never") return for_files != "deny";
  // With a length of zero, this only asks whether the kernel knows the advice.
  return CollapseIntoHugePages(trial->data(), 0) == 0;
}

std::unique_ptr<SharedSlab> SharedSlab::Create(std::string name, int64_t capacity_bytes) {
  capacity_bytes = WholeHugePages(capacity_bytes);
  // `ulimit -f` applies to memory files too, and exceeding it raises a signal.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || std::cmp_less(limit.rlim_cur, capacity_bytes)) {
    return nullptr;
  }
  Descriptor file(memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || fchmod(file.get(), kUnclaimedMode) != 0) return nullptr;

  std::unique_ptr<SharedSlab> slab(
      new SharedSlab(std::move(name), std::move(file), capacity_bytes));
  if (mmap(slab->data(), capacity_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
           slab->file_.get(), 0) == MAP_FAILED) {
    return nullptr;
  }
  madvise(slab->data(), capacity_bytes, MADV_HUGEPAGE);
  return slab;
}

SharedSlab::SharedSlab(std::string name, Descriptor file, int64_t capacity_bytes)
    : name_(std::move(name)),
      file_(std::move(file)),
      addresses_(capacity_bytes, MappedMemory::Use::kSparse) {}

bool SharedSlab::Grow(int64_t size_bytes, ThreadPool& pool) {
  const int64_t begin = size_bytes_, end = WholeHugePages(size_bytes);
  if (end <= begin) return true;
  if (ftruncate(file_.get(), end) != 0) return false;

  // Huge pages are made before they are filled, which saves copying them. The kernel needs one
  // small page in each to start from, and puts the huge page on that page's node.
  const int num_pages = static_cast<int>((end - begin) / kHugePageBytes);
  const EvenSplit split(num_pages, std::min(num_pages, pool.num_threads()));
  pool.Run(split.num_parts(), [&](int task, int /*thread*/) {
    const Range pages = split[task];
    for (int page = pages.begin; page < pages.end; ++page) {
      if (pwrite(file_.get(), "", 1, begin + page * kHugePageBytes) != 1) return;
    }
    CollapseIntoHugePages(data() + begin + pages.begin * kHugePageBytes,
                          pages.size() * kHugePageBytes);
  });

  // Small pages fill any gaps now, while a lack of memory is an error and not a SIGBUS.
  while (fallocate(file_.get(), 0, begin, end - begin) != 0) {
    if (errno != EINTR) return false;
  }
  size_bytes_ = end;
  return true;
}

void SharedSlab::Share() {
  Descriptor read_only = ReopenReadOnly(file_);
  if (!read_only || size_bytes_ == 0) return;
  // A file can be sealed only when it has no writable mapping.
  MapReadOnly(read_only);
  if (Descriptor equal = FindEqualOrClaim()) {
    MapReadOnly(equal);
    file_ = std::move(equal);  // Later processes find it here too, even if its maker has ended.
  } else if (fcntl(file_.get(), F_ADD_SEALS, kOfferSeals) != 0) {
    fchmod(file_.get(), kUnclaimedMode);
  }
}

// Each process makes its claim before it looks for others, so of two that get here together, at
// least one sees the other. It withdraws for a random time, and then finds the other's offer.
Descriptor SharedSlab::FindEqualOrClaim() const {
  std::minstd_rand random(std::chrono::steady_clock::now().time_since_epoch().count() ^ getpid());
  Descriptor equal;
  for (int attempt = 0; attempt < kMaxClaimAttempts; ++attempt) {
    fchmod(file_.get(), kClaimedMode);
    if (AskPeers(equal) != Peers::kMayOffer) break;
    fchmod(file_.get(), kUnclaimedMode);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % kMaxBackOffMicros));
  }
  return equal;
}

SharedSlab::Peers SharedSlab::AskPeers(Descriptor& equal) const {
  struct stat ours {
  }, theirs{};
  if (fstat(file_.get(), &ours) != 0) return Peers::kOfferNone;
  Peers peers = Peers::kOfferNone;
  for (Descriptor& file : OpenPeerFiles(name_)) {
    // The seals are read first, because only they make the size final.
    const int seals = fcntl(file.get(), F_GET_SEALS);
    if (seals < 0 || fstat(file.get(), &theirs) != 0 || theirs.st_ino == ours.st_ino ||
        theirs.st_size != size_bytes_) {
      continue;
    }
    if ((seals & kOfferSeals) != kOfferSeals) {
      if ((theirs.st_mode & ACCESSPERMS) == kClaimedMode) peers = Peers::kMayOffer;
    } else if (HasSameBytes(file)) {
      equal = std::move(file);
      return Peers::kOfferEqual;
    }
  }
  return peers;
}

bool SharedSlab::HasSameBytes(const Descriptor& other) const {
  void* const bytes = mmap(nullptr, size_bytes_, PROT_READ, MAP_SHARED, other.get(), 0);
  if (bytes == MAP_FAILED) return false;
  const bool is_same = std::memcmp(bytes, data(), size_bytes_) == 0;
  munmap(bytes, size_bytes_);
  return is_same;
}

void SharedSlab::MapReadOnly(const Descriptor& file) {
  if (mmap(data(), addresses_.size_bytes(), PROT_READ, MAP_SHARED | MAP_FIXED, file.get(), 0) ==
      MAP_FAILED) {
    throw std::bad_alloc();
  }
  madvise(data(), addresses_.size_bytes(), MADV_HUGEPAGE);
  // A new mapping may otherwise map the file's huge pages in small pieces.
  CollapseIntoHugePages(data(), size_bytes_);
}

}  // namespace kvrelay
