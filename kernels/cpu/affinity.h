// Applies the choices of topology.h to running threads. Placement only affects speed, so whatever
// the system refuses is left as it was. docs/shared-machine.md gives the policy.
#pragma once

#include <pthread.h>

#include <filesystem>
#include <set>
#include <span>
#include <vector>

#include "kernels/cpu/topology.h"
#include "kernels/descriptor.h"

namespace kvrelay {

// The CPUs that the calling thread may run on. Empty if the system does not say.
std::vector<Cpu> AllowedCpus();

// NUMA nodes that no other claim has, for as long as this exists.
struct NodeClaim {
  std::set<int> nodes;
  std::vector<Descriptor> locks;
};

// Claims what ChooseNodes() picks from the unclaimed nodes, which may be none. A claim is a lock on
// each node's folder in `sysfs`, so it ends with its process. Never waits.
NodeClaim ClaimNodes(const std::filesystem::path& sysfs, std::span<const Cpu> cpus,
                     int num_threads);

// Keeps the calling thread, and the threads that it starts from now on, on the nodes that it can
// claim for `num_threads`. If it can claim none, it stays free to run on any. The claim lasts until
// the process ends, and later calls do nothing.
void ConfineToNodes(int num_threads);

// Keeps each of a pool's threads on a set of CPUs of its own.
//
// The thread that calls the pool is never bound, since the threads that it starts would inherit its
// set. One set is left vacant for it instead. Not thread-safe.
class ThreadPlacement {
 public:
  // Places nothing.
  ThreadPlacement() = default;
  // Binds `workers`, which must outlive this. `sets` has one more element, for the caller, or
  // is empty to place nothing.
  ThreadPlacement(std::span<const pthread_t> workers, std::vector<std::vector<int>> sets);

  // If the caller's `cpu` is in a worker's set, moves that worker to the vacant set. Otherwise this
  // makes no system call.
  void MakeRoomForCaller(int cpu);

 private:
  std::vector<std::vector<int>> sets_;
  std::vector<pthread_t> worker_of_set_;  // The vacant set's element has no meaning.
  int vacant_set_ = 0;
  std::vector<int> set_of_cpu_;  // -1 for a CPU that is in no set.
};

}  // namespace kvrelay
