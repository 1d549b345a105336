#include "common/transfer/chunk_channel.h"

#include <optional>
#include <utility>

#include "common/base/status.h"

namespace kvrelay {
namespace {

// One buffer is being gathered, one is on the wire, and the transport may still hold a third.
constexpr int kNumRingBuffers = 3;

class StreamSender final : public ChunkSender {
 public:
  StreamSender(SendingTransport& transport, const ChunkSenderOptions& options)
      : transport_(transport), options_(options) {}

  bool CanBatch(const KvStore&, std::span<const KvSlots> chunks) const override {
    return chunks.size() == 1;
  }

  absl::Status Send(KvStore& store, std::span<const KvSlots> chunks, int64_t& size_bytes) override {
    if (!ring_) ring_.emplace(kNumRingBuffers, options_.max_chunk_bytes, &store);
    for (const KvSlots& chunk : chunks) {
      const int64_t payload_bytes = PayloadBytes(store.geometry(), chunk, options_.dtype);
      KVRELAY_ASSIGN_OR_RETURN(Staged payload,
                               ring_->Take(payload_bytes, Deadline(), options_.hung_up));
      const v1::KvChunk header = GatherChunk(store, chunk, options_.dtype, payload);
      KVRELAY_RETURN_IF_ERROR(transport_.SendChunk(header, std::move(payload), Deadline()));
      size_bytes += payload_bytes;
    }
    return absl::OkStatus();
  }

 private:
  TimePoint Deadline() const { return Clock::now() + options_.stall_timeout; }

  SendingTransport& transport_;
  const ChunkSenderOptions options_;
  std::optional<StagingRing> ring_;
};

class StreamReceiver final : public ChunkReceiver {
 public:
  StreamReceiver(const ReceivingTransport& transport, DType wire_dtype)
      : transport_(transport), wire_dtype_(wire_dtype) {}

  bool Accepts(const v1::PrefillResponse& message) const override { return message.has_chunk(); }

  absl::Status Take(const v1::PrefillResponse& message, ChunkSink& sink,
                    int64_t& size_bytes) override {
    const std::vector<std::string_view> payload = transport_.PayloadOf(message);
    KVRELAY_RETURN_IF_ERROR(sink.Take(message.chunk(), payload, wire_dtype_));
    for (const std::string_view piece : payload) size_bytes += std::ssize(piece);
    return absl::OkStatus();
  }

 private:
  const ReceivingTransport& transport_;
  const DType wire_dtype_;
};

}  // namespace

std::unique_ptr<ChunkSender> CreateStreamSender(SendingTransport& transport,
                                                const ChunkSenderOptions& options) {
  return std::make_unique<StreamSender>(transport, options);
}

std::unique_ptr<ChunkReceiver> CreateStreamReceiver(const ReceivingTransport& transport,
                                                    DType wire_dtype) {
  return std::make_unique<StreamReceiver>(transport, wire_dtype);
}

}  // namespace kvrelay
