#include "common/transfer/nccl/lanes.h"

#include <algorithm>

#include "common/runtime/sharded_kv_store.h"
#include "kernels/shard.h"

namespace kvrelay {

bool Lanes::CanCarry(const KvGeometry& geometry, std::span<const KvSlots> chunks,
                     DType dtype) const {
  int64_t lane_bytes = 0;
  for (const KvSlots& chunk : chunks) {
    const LayerShape shape = geometry.ShapeOf(chunk.layer);
    if (!CanShard(shape, count())) return false;
    lane_bytes +=
        StagingBuffer::RoomFor(chunk.count * ShapeOfShard(shape, count()).SlotBytes(dtype));
  }
  const int most_per_rank = count() / std::min(num_ranks, num_peer_ranks);
  return most_per_rank * lane_bytes <= StagingBuffer::kCapacityBytes;
}

LaneBuffers::LaneBuffers(const RankFactories& factories) {
  for (const auto& factory : factories) buffers_.push_back(factory->CreateStagingBuffer());
}

void LaneBuffers::Plan(KvStore& pool, std::span<const KvSlots> chunks, DType dtype, Lanes lanes) {
  lanes_ = lanes;
  for (int rank = 0; rank < lanes.num_ranks; ++rank) {
    buffers_[rank]->Plan(PoolOfRank(pool, rank), chunks, dtype, lanes.per_rank());
  }
}

void LaneBuffers::PlanProbe(Lanes lanes) {
  lanes_ = lanes;
  for (const auto& buffer : buffers_) {
    buffer->PlanProbe(lanes.per_rank(), StagingBuffer::kCapacityBytes / lanes.count());
  }
}

void LaneBuffers::Gather() {
  for (const auto& buffer : buffers_) buffer->Gather();
}

// Each lane has another odd factor, so that the sum changes if two are swapped.
uint64_t LaneBuffers::Checksum() {
  uint64_t sum = 0;
  for (int lane = 0; lane < lanes_.count(); ++lane) {
    sum += (2 * lane + 1) * buffers_[lane / lanes_.per_rank()]->Checksum(lane % lanes_.per_rank());
  }
  return sum;
}

void LaneBuffers::Scatter() {
  for (const auto& buffer : buffers_) buffer->Scatter();
}

LaneCommunicators::LaneCommunicators(const RankFactories& factories, Lanes lanes,
                                     const std::string& invitations, bool sends)
    : lanes_per_rank_(lanes.per_rank()) {
  const size_t size = invitations.size() / lanes.count();
  for (int lane = 0; lane < lanes.count(); ++lane) {
    communicators_.push_back(
        factories[lane / lanes_per_rank_]->Connect(invitations.substr(lane * size, size), sends));
  }
}

bool LaneCommunicators::IsIdle() {
  // Every lane is asked, because a lane may make progress only then.
  return std::ranges::count_if(communicators_, &Communicator::IsIdle) == std::ssize(communicators_);
}

void LaneCommunicators::Post(LaneBuffers& buffers) {
  for (int lane = 0; lane < std::ssize(communicators_); ++lane) {
    communicators_[lane]->Post(buffers.of_rank(lane / lanes_per_rank_), lane % lanes_per_rank_);
  }
}

}  // namespace kvrelay
