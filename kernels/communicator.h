// Moves KV from one device's memory to another's, without passing through the host's. Failures
// throw std::runtime_error, or std::bad_alloc if memory runs out.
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

  // An upper bound on the capacity that a chunk with this payload takes.
  static int64_t RoomFor(int64_t payload_bytes) { return payload_bytes + 32; }

  virtual ~StagingBuffer() = default;

  // Lays out these chunks, which must fit, in sections. Section i has the Shard {i, num_sections}
  // of each chunk's heads. Two sections have the same layout if their chunks agree in slot counts,
  // type and heads. `store` must belong to the same back end, and it and `chunks` must stay valid
  // for the calls below.
  virtual void Plan(KvStore& store, std::span<const KvSlots> chunks, DType dtype,
                    int num_sections) = 0;
  // Lays out a test message, in sections of up to `section_bytes`. Gather() then fills the buffer
  // with fresh noise, and Scatter() does nothing.
  virtual void PlanProbe(int num_sections, int64_t section_bytes) = 0;

  // These three block until the device is done. The checksum is computed on the device.
  virtual void Gather() = 0;
  virtual uint64_t Checksum(int section) = 0;
  virtual void Scatter() = 0;
};

// One end of a one-way connection. Messages carry no tag: sends and receives match by order, and
// must agree in size. No call blocks, except the destructor, which aborts a posted transfer and may
// never return.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Whether the connection is made and the last posted transfer has ended. If the peer has died,
  // this may stay false for ever.
  virtual bool IsIdle() = 0;

  // Starts to send or to receive a section. The communicator must be idle, and the buffer must be
  // left alone until the communicator is idle again or destroyed.
  virtual void Post(StagingBuffer& buffer, int section) = 0;
};

// One thread must create, use and destroy all of a process's invitations and communicators.
class CommunicatorFactory {
 public:
  virtual ~CommunicatorFactory() = default;

  // The two ends of a connection need the same library, such as "NCCL 2.28.9", and different
  // devices.
  virtual std::string library() const = 0;
  virtual std::string device_id() const = 0;
  // Whether one thread may have calls in progress on several communicators.
  virtual bool allows_concurrent_calls() const = 0;

  virtual std::unique_ptr<StagingBuffer> CreateStagingBuffer() = 0;

  // Starts to listen for the two ends of one connection, and returns the address to give them. This
  // holds a thread and a file descriptor until both have connected.
  virtual std::string Invite() = 0;
  // Dials the address in `invitation`.
  virtual std::unique_ptr<Communicator> Connect(const std::string& invitation, bool sends) = 0;
};

}  // namespace kvrelay
