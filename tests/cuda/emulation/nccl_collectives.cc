// NCCL's collectives among the devices of one process. A rank waits until all have come to their
// next collective, for ever if need be. If those differ in kind, type or size, the process ends.
//
// KVRELAY_EMULATED_NCCL names a fault. These strike once, after the first broadcast:
// "no-all-reduce" leaves out every rank's next all-reduce, and "misordered" swaps the next two of
// rank 1. These strike rank 1's first all-reduce after a SIGUSR2: "rank-error" and "rank-hang".
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/dtype.h"
#include "tests/cuda/emulation/device.h"
#include "tests/cuda/emulation/nccl_state.h"

namespace kvrelay::emulation {

struct Collective {
  bool sums = false;  // Otherwise it is a broadcast.
  std::span<std::byte> bytes;
  DType dtype = DType::kF32;
  bool is_captured = false;

  std::vector<float> Values() const {
    std::vector<float> values(bytes.size() / SizeOf(dtype));
    Convert(bytes.data(), dtype, values.data(), DType::kF32, values.size());
    return values;
  }

  // Rounds the sum to its type, as each step of NCCL's ring does.
  void Add(const Collective& other) const {
    std::vector<float> sum = Values();
    std::ranges::transform(sum, other.Values(), sum.begin(), std::plus());
    Convert(sum.data(), DType::kF32, bytes.data(), dtype, sum.size());
  }
};

struct Group {
  struct Member {
    int device = 0;
    cudaStream_t stream = nullptr;
    std::optional<Collective> arrived;  // The one that its stream has come to.
    bool is_done = false;               // Whether that one has its result.
    int num_since_broadcast = -1;       // The all-reduces issued since the first broadcast.
    std::optional<Collective> held_back;
  };

  // The work of `rank` has come to `collective`. Returns whether it may go on.
  bool Attempt(int rank, const Collective& collective) {
    Member& own = members[rank];
    if (std::exchange(own.is_done, false)) return true;
    own.arrived = collective;
    if (std::exchange(is_advancing, true)) return false;
    // Nobody may be waiting for the other ranks' streams, so they are run from here.
    for (const Member& member : members) {
      if (member.stream != nullptr) Advance(member.stream);
    }
    is_advancing = false;
    if (!std::ranges::all_of(members,
                             [](const Member& each) { return each.arrived.has_value(); })) {
      return false;
    }
    Run();
    own.is_done = false;
    return true;
  }

  void Run() {
    const Collective first = *members.front().arrived;
    for (Member& member : std::span(members).subspan(1)) {
      const Collective& other = *member.arrived;
      if (other.sums != first.sums || other.dtype != first.dtype ||
          other.bytes.size() != first.bytes.size())
        Fail("the ranks' collectives do not match");
      if (other.is_captured != first.is_captured) Fail("only some ranks captured a collective");
      if (first.sums) first.Add(other);
    }
    for (Member& member : members) {
      if (&member != members.data()) std::ranges::copy(first.bytes, member.arrived->bytes.begin());
      member.arrived.reset();
      member.is_done = true;
    }
  }

  std::vector<Member> members;
  bool is_advancing = false;
};

namespace {

std::atomic<bool> is_signalled = false;

void Issue(ncclComm_t communicator, Collective collective, cudaStream_t stream) {
  const auto lock = Lock();
  Group::Member& member = communicator->group->members[communicator->rank];
  if (member.device != CurrentDevice()) Fail("a collective was issued for another device");
  RequireDeviceMemory(collective.bytes.data(), collective.bytes.size(), "NCCL's buffer");
  member.stream = stream;
  cudaStreamCaptureStatus status{};
  cudaStreamIsCapturing(stream, &status);
  collective.is_captured = status != cudaStreamCaptureStatusNone;
  EnqueueKernelAttempts(stream, [group = communicator->group, rank = communicator->rank,
                                 collective] { return group->Attempt(rank, collective); });
}

Collective InPlace(bool sums, const void* from, void* to, size_t count, ncclDataType_t type) {
  if (from != to || (type != ncclFloat32 && type != ncclBfloat16)) {
    Fail("a collective of a kind that is not emulated");
  }
  const DType dtype = type == ncclFloat32 ? DType::kF32 : DType::kBF16;
  return {sums, {static_cast<std::byte*>(to), count * SizeOf(dtype)}, dtype};
}

}  // namespace
}  // namespace kvrelay::emulation

using namespace kvrelay::emulation;  // NOLINT(google-build-using-namespace)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

ncclResult_t ncclCommInitAll(ncclComm_t* communicators, int num_ranks, const int* devices) {
  if (IsFault("rank-error") || IsFault("rank-hang")) {
    std::signal(SIGUSR2, [](int) { is_signalled = true; });
  }
  const auto group = std::make_shared<Group>();
  for (int rank = 0; rank < num_ranks; ++rank) {
    if (std::count(devices, devices + num_ranks, devices[rank]) > 1) return ncclInvalidUsage;
    group->members.push_back({.device = devices[rank]});
  }
  for (int rank = 0; rank < num_ranks; ++rank) {
    communicators[rank] = new ncclComm{.group = group, .rank = rank};
  }
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t /*sum*/, ncclComm_t communicator, cudaStream_t stream) {
  const Collective collective = InPlace(/*sums=*/true, from, to, count, type);
  Group::Member& member = communicator->group->members[communicator->rank];
  const bool is_first = member.num_since_broadcast >= 0 && member.num_since_broadcast++ == 0;
  if (is_first && IsFault("no-all-reduce")) return ncclSuccess;
  if (communicator->rank == 1) {
    if (is_signalled && IsFault("rank-error")) return ncclSystemError;
    while (is_signalled && IsFault("rank-hang")) pause();
    if (is_first && IsFault("misordered")) {
      member.held_back = collective;
      return ncclSuccess;
    }
  }
  Issue(communicator, collective, stream);
  if (member.held_back) Issue(communicator, *std::exchange(member.held_back, {}), stream);
  return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type,
                           int /*root*/, ncclComm_t communicator, cudaStream_t stream) {
  int& num_since = communicator->group->members[communicator->rank].num_since_broadcast;
  num_since = std::max(num_since, 0);
  Issue(communicator, InPlace(/*sums=*/false, from, to, count, type), stream);
  return ncclSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
