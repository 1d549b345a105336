// Moving KV from one device's memory to another's, without the host's. Failures throw
// std::runtime_error, or std::bad_alloc for want of memory.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "kernels/kv_store.h"

namespace kvrelay {

// A staging buffer in device memory, for several chunks of KV. One thread at a time may use it.
class StagingBuffer {
 public:
  static constexpr int64_t kCapacityBytes = 16 << 20;

  // What a chunk takes of the capacity, at most.
  static int64_t RoomFor(int64_t payload_bytes) { return payload_bytes + 32; }

  virtual ~StagingBuffer() = default;

  // Lays out these chunks, which must fit. Equal counts, types and heads give equal layouts.
  // `store` is of the same back end. It and `chunks` must stay valid for the calls below.
  virtual void Plan(KvStore& store, std::span<const KvSlots> chunks, DType dtype) = 0;
  // Makes it as large as can be. Gather() then fills it with fresh noise, and Scatter() does
  // nothing.
  virtual void PlanProbe() = 0;

  // These return when they are done. The checksum is computed on the device.
  virtual void Gather() = 0;
  virtual uint64_t Checksum() = 0;
  virtual void Scatter() = 0;
};

// One end of a one-way connection. Parcels carry no tag: they match by order, and must agree in
// size. No call waits, except the destructor, which aborts what is posted and may never return.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Whether the connection is made and the last parcel has gone or come. If the peer has died, it
  // may stay false for ever.
  virtual bool IsIdle() = 0;

  // Starts to send or to receive. The link must be idle, and the parcel must be left alone until it
  // is idle again or destroyed.
  virtual void Post(StagingBuffer& parcel) = 0;
};

// Invitations and links of one device must all be made, used and destroyed by one thread.
class CommunicatorFactory {
 public:
  virtual ~CommunicatorFactory() = default;

  // Two ends need the same library, such as "NCCL 2.28.9", and different devices.
  virtual std::string library() const = 0;
  virtual std::string device_id() const = 0;

  virtual std::unique_ptr<StagingBuffer> CreateStagingBuffer() = 0;

  // Listens for the two ends of one link. It costs a thread and a descriptor until both have come.
  virtual std::string Invite() = 0;
  // Dials the address in `invitation`.
  virtual std::unique_ptr<Communicator> Connect(const std::string& invitation, bool sends) = 0;
};

}  // namespace kvrelay
