// Transfers between two workers that may each have several ranks.
//
// The heads of every chunk are cut into as many shards as both numbers of ranks divide. Each shard
// has a *lane*: a communicator from the one rank that has it to the one that needs it. Between two
// workers with one GPU each, there is one lane. Failures throw, as in kernels/communicator.h.
#pragma once

#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "kernels/communicator.h"

namespace kvrelay {

// One factory for each of a worker's ranks.
using RankFactories = std::vector<std::unique_ptr<CommunicatorFactory>>;

// The lanes between this worker and a peer. A rank has consecutive ones.
struct Lanes {
  int num_ranks = 1;
  int num_peer_ranks = 1;

  bool operator==(const Lanes&) const = default;
  int count() const { return std::lcm(num_ranks, num_peer_ranks); }
  int per_rank() const { return count() / num_ranks; }

  // Whether the chunks can be cut into these lanes, and then fit the staging buffers of both ends.
  bool CanCarry(const KvGeometry& geometry, std::span<const KvSlots> chunks, DType dtype) const;
};

// A StagingBuffer on each rank, with a section for each of its lanes.
class LaneBuffers {
 public:
  explicit LaneBuffers(const RankFactories& factories);

  // `pool` has whole slots.
  void Plan(KvStore& pool, std::span<const KvSlots> chunks, DType dtype, Lanes lanes);
  void PlanProbe(Lanes lanes);

  void Gather();
  uint64_t Checksum();
  void Scatter();

  StagingBuffer& of_rank(int rank) { return *buffers_[rank]; }

 private:
  std::vector<std::unique_ptr<StagingBuffer>> buffers_;
  Lanes lanes_;
};

// A Communicator for each lane. They are posted together: ranks and lanes form no cycle, so no lane
// can wait for another for ever.
class LaneCommunicators {
 public:
  // `invitations` has one for each lane, one after another.
  LaneCommunicators(const RankFactories& factories, Lanes lanes, const std::string& invitations,
                    bool sends);

  bool IsIdle();
  void Post(LaneBuffers& buffers);

 private:
  const int lanes_per_rank_;
  std::vector<std::unique_ptr<Communicator>> communicators_;  // [lane]
};

}  // namespace kvrelay
