#include "kernels/cpu/affinity.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <string>
#include <utility>

namespace kvrelay {
namespace {

constexpr char kSysfs[] = "/sys/devices/system";

cpu_set_t MaskOfCpus(std::span<const int> ids) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int id : ids) CPU_SET(id, &mask);
  return mask;
}

void BindThread(pthread_t thread, std::span<const int> ids) {
  const cpu_set_t mask = MaskOfCpus(ids);
  pthread_setaffinity_np(thread, sizeof mask, &mask);
}

bool IsBoundTo(pthread_t thread, std::span<const int> ids) {
  const cpu_set_t expected = MaskOfCpus(ids);
  cpu_set_t actual;
  return pthread_getaffinity_np(thread, sizeof actual, &actual) == 0 &&
         CPU_EQUAL(&actual, &expected);
}

bool IsInContainer() {
  constexpr ino_t kInitialPidNamespace = 0xEFFFFFFC;  // The kernel's PROC_PID_INIT_INO.
  struct stat status {};
  return stat("/proc/self/ns/pid", &status) != 0 || status.st_ino != kInitialPidNamespace;
}

NodeClaim ClaimNodesAndMoveThere(int num_threads) {
  // Each container has a sysfs of its own, so all of them would claim the same node.
  if (IsInContainer()) return {};
  const std::vector<Cpu> cpus = AllowedCpus();
  NodeClaim claim = ClaimNodes(kSysfs, cpus, num_threads);
  std::vector<int> ids;
  for (const Cpu& cpu : cpus) {
    if (claim.nodes.contains(cpu.node)) ids.push_back(cpu.id);
  }
  if (!ids.empty() && ids.size() < cpus.size()) BindThread(pthread_self(), ids);
  return claim;
}

}  // namespace

std::vector<Cpu> AllowedCpus() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) return {};
  std::vector<int> ids;
  for (int id = 0; id < CPU_SETSIZE; ++id) {
    if (CPU_ISSET(id, &mask)) ids.push_back(id);
  }
  return ReadTopology(kSysfs, ids);
}

NodeClaim ClaimNodes(const std::filesystem::path& sysfs, std::span<const Cpu> cpus,
                     int num_threads) {
  for (std::set<int> taken;;) {
    NodeClaim claim{.nodes = ChooseNodes(cpus, num_threads, taken)};
    for (const int node : claim.nodes) {
      const std::filesystem::path folder = sysfs / "node" / ("node" + std::to_string(node));
      Descriptor lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
      if (!lock || flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
        taken.insert(node);
        break;
      }
      claim.locks.push_back(std::move(lock));
    }
    if (claim.locks.size() == claim.nodes.size()) return claim;
  }
}

void ConfineToNodes(int num_threads) {
  static const NodeClaim kClaim = ClaimNodesAndMoveThere(num_threads);
}

ThreadPlacement::ThreadPlacement(std::span<const pthread_t> workers,
                                 std::vector<std::vector<int>> sets)
    : sets_(std::move(sets)), worker_of_set_(sets_.size()), set_of_cpu_(CPU_SETSIZE, -1) {
  for (int set = 0; set < std::ssize(sets_); ++set) {
    for (const int id : sets_[set]) set_of_cpu_[id] = set;
    if (set == vacant_set_) continue;
    worker_of_set_[set] = workers[set - 1];
    BindThread(worker_of_set_[set], sets_[set]);
  }
}

void ThreadPlacement::MakeRoomForCaller(int cpu) {
  if (cpu < 0 || cpu >= std::ssize(set_of_cpu_)) return;
  const int set = set_of_cpu_[cpu];
  if (set < 0 || set == vacant_set_) return;
  const pthread_t worker = worker_of_set_[set];
  if (!IsBoundTo(worker, sets_[set])) {
    // The process has been given other CPUs, as by `taskset -a -p`, and that choice stands.
    set_of_cpu_.clear();
    return;
  }
  BindThread(worker, sets_[vacant_set_]);
  worker_of_set_[vacant_set_] = worker;
  vacant_set_ = set;
}

}  // namespace kvrelay
