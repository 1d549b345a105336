// Chunks from GPU to GPU. The sender gathers several into a staging buffer and offers it on the
// hand-off's stream. If the receiver is ready, both post the transfer. Chunks that do not arrive
// that way, for whatever reason, go through the stream. prefill.proto defines the messages, and
// calls a communicator a link.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "common/transfer/cancel_on_stop.h"
#include "common/transfer/chunk_channel.h"
#include "common/transfer/nccl/communicator_pool.h"

namespace kvrelay {

inline int64_t PayloadBytes(const KvStore& store, std::span<const KvSlots> chunks, DType dtype) {
  int64_t size_bytes = 0;
  for (const KvSlots& chunk : chunks) size_bytes += PayloadBytes(store.geometry(), chunk, dtype);
  return size_bytes;
}

// `peer` must suit the pool. A transfer may take `timeout`. All that is passed by reference
// must outlive the result.
std::unique_ptr<ChunkSender> CreateNcclSender(CommunicatorPool& pool, const v1::LinkEnd& peer,
                                              SendingTransport& transport,
                                              const ChunkSenderOptions& options, Duration timeout);

std::unique_ptr<ChunkReceiver> CreateNcclReceiver(CommunicatorPool& pool, const v1::LinkEnd& peer,
                                                  ReceivingTransport& transport,
                                                  CancelOnStop& cancel, DType wire_dtype,
                                                  Duration stall_timeout);

}  // namespace kvrelay
