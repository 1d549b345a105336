// The channel that carries a hand-off's chunks: either its own gRPC stream, or NCCL
// (nccl/nccl_chunks.h). Each side chooses one at the start, and then uses only these interfaces.
#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <memory>
#include <span>
#include <stop_token>

#include "common/transfer/protocol.h"
#include "common/transfer/transport.h"

namespace kvrelay {

class ChunkSender {
 public:
  virtual ~ChunkSender() = default;

  // Whether one Send() can take all of `chunks`. It can always take a single one.
  virtual bool CanBatch(const KvStore& store, std::span<const KvSlots> chunks) const = 0;
  // Sends these slots, and adds each payload that has gone to `size_bytes`. A failure ends the
  // hand-off.
  virtual absl::Status Send(KvStore& store, std::span<const KvSlots> chunks,
                            int64_t& size_bytes) = 0;
};

class ChunkReceiver {
 public:
  virtual ~ChunkReceiver() = default;

  // Whether `message` holds or announces chunks.
  virtual bool Accepts(const v1::PrefillResponse& message) const = 0;
  // Verifies the chunks of such a message, writes them to `sink`, and adds their payloads to
  // `size_bytes`. It may succeed with none written; the sender then sends them again. A failure
  // ends the hand-off.
  virtual absl::Status Take(const v1::PrefillResponse& message, ChunkSink& sink,
                            int64_t& size_bytes) = 0;
};

struct ChunkSenderOptions {
  DType dtype{};  // on the wire
  int64_t max_chunk_bytes = 0;
  // How long the peer may take to make room for a message, or to answer one.
  Duration stall_timeout{};
  std::stop_token hung_up;
};

// Chunks as messages of the hand-off's stream. `transport` must outlive the result.
std::unique_ptr<ChunkSender> CreateStreamSender(SendingTransport& transport,
                                                const ChunkSenderOptions& options);
std::unique_ptr<ChunkReceiver> CreateStreamReceiver(const ReceivingTransport& transport,
                                                    DType wire_dtype);

}  // namespace kvrelay
