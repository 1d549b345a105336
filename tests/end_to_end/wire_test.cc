// The bytes of a hand-off: staging, encoding, and what an ordinary generated client sees.
#include <grpcpp/channel.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <xxhash.h>

#include <cstring>

#include "common/net/convert.h"
#include "common/transfer/grpc_codec.h"
#include "kvrelay/v1/prefill.grpc.pb.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"
#include "tests/support/tokens.h"

namespace kvrelay::test {
namespace {

using namespace std::string_literals;

absl::StatusOr<Staged> TakeNow(StagingRing& ring, int64_t size_bytes) {
  return ring.Take(size_bytes, Clock::now(), {});
}

grpc::ByteBuffer InSlices(const std::string& bytes, size_t slice_bytes) {
  std::vector<grpc::Slice> slices;
  for (size_t i = 0; i < bytes.size(); i += slice_bytes)
    slices.emplace_back(bytes.substr(i, slice_bytes));
  return {slices.data(), slices.size()};
}

v1::PrefillResponse Chunk(int layer, const std::string& payload) {
  v1::PrefillResponse message;
  message.mutable_chunk()->set_layer(layer);
  message.mutable_chunk()->set_payload(payload);
  return message;
}

v1::PrefillRequest Open(const DecodeWorker& caller, const Tokens& tokens) {
  v1::PrefillRequest request;
  v1::PrefillOpen& open = *request.mutable_open();
  open.set_protocol_version(1);
  *open.mutable_fingerprint() = caller.client().GetModelInfo().value().fingerprint();
  open.mutable_tokens()->Add(tokens.begin(), tokens.end());
  return request;
}

TEST(WireTest, AStagingBufferIsReusedOnlyWhenGrpcHasLetGoOfAllOfIt) {
  StagingRing ring(1, 4096);
  std::vector<grpc::Slice> slices;
  Staged staged = TakeNow(ring, 4096).value();
  const void* const memory = staged.data.get();
  ASSERT_TRUE(EncodeChunk({}, std::move(staged)).Dump(&slices).ok());
  EXPECT_EQ(slices.back().begin(), memory);

  slices = {slices.back().sub(1000, 2000)};
  EXPECT_THAT(TakeNow(ring, 1), StatusIs(absl::StatusCode::kDeadlineExceeded, "did not read"));
  const std::stop_source hung_up;
  hung_up.request_stop();
  EXPECT_THAT(ring.Take(1, Clock::now() + std::chrono::hours(1), hung_up.get_token()),
              FailsWith("cancelled"));
  slices.clear();
  EXPECT_EQ(TakeNow(ring, 1).value().data.get(), memory);
}

TEST(WireTest, AnEncodedChunkHasProtobufsOwnBytesAndOutlivesItsRing) {
  for (const int size : {1, 123, 124, 127, 128, 16383, 16384, 1 << 21}) {
    Staged staged = StagingRing(1, size).Take(size, Clock::now(), {}).value();
    std::memset(staged.data.get(), 'k', size);
    grpc::Slice wire;
    ASSERT_TRUE(EncodeChunk(Chunk(7, "").chunk(), std::move(staged)).DumpToSingleSlice(&wire).ok());
    EXPECT_TRUE(std::string(wire.begin(), wire.end()) ==
                Chunk(7, std::string(size, 'k')).SerializeAsString())
        << size;
  }
}

// DecodeInPlace(), with the payload put back into the message.
bool DecodeAndJoin(grpc::ByteBuffer& wire, v1::PrefillResponse& message) {
  std::vector<grpc::Slice> payload;
  if (!DecodeInPlace(wire, message, payload)) return false;
  for (const grpc::Slice& slice : payload)
    *message.mutable_chunk()->mutable_payload() += SliceBytes(slice);
  return true;
}

TEST(WireTest, AfterAChunkEveryEncodingDecodesAsItDoesAfresh) {
  const std::string chunk = Chunk(2, std::string(300, 'a')).SerializeAsString();
  const std::string heartbeat = "\x22\x00"s, unknown = "\x4a\x01z";
  const std::string encodings[] = {
      chunk,
      Chunk(0, "no layer").SerializeAsString(),
      Chunk(5, "").SerializeAsString(),
      "\x1a\x06\x7a\x02xy\x08\x03",                   // the payload first
      "\x1a\x88\x00\x7a\x82\x00xy\x08\x83\x00"s,      // padded varints
      chunk + Chunk(0, "later").SerializeAsString(),  // in two parts
      unknown + chunk,
      heartbeat + chunk,
      chunk + heartbeat,
      unknown,
      "",
      chunk.substr(0, 100),  // malformed, like the next
      chunk + "\x00"s,
  };
  for (const std::string& bytes : encodings) {
    for (const size_t slice_bytes : {1, 7, 1000}) {
      v1::PrefillResponse expected, message = Chunk(9, std::string(1000, 'b'));
      grpc::ByteBuffer wire = InSlices(bytes, slice_bytes);
      const bool is_valid = expected.ParseFromString(bytes);
      ASSERT_EQ(DecodeAndJoin(wire, message), is_valid) << ::testing::PrintToString(bytes);
      EXPECT_TRUE(!is_valid || message.DebugString() == expected.DebugString())
          << message.DebugString();
    }
  }
}

TEST(WireTest, ADamagedChunkIsJudgedAsProtobufJudgesItHoweverItIsSliced) {
  const std::string whole = Chunk(3, std::string(24, '\0')).SerializeAsString();
  for (size_t bit = 0; bit < 8 * whole.size(); ++bit) {
    std::string bytes = whole;
    bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ 1 << bit % 8);
    for (size_t slice_bytes = 1; slice_bytes <= bytes.size(); ++slice_bytes) {
      v1::PrefillResponse message;
      grpc::ByteBuffer wire = InSlices(bytes, slice_bytes);
      ASSERT_EQ(DecodeAndJoin(wire, message), v1::PrefillResponse().ParseFromString(bytes)) << bit;
    }
  }
}

TEST(WireTest, AChunksPayloadStaysInTheBuffersThatItCameIn) {
  grpc::ByteBuffer wire = InSlices(Chunk(2, std::string(5000, 'b')).SerializeAsString(), 999);
  std::vector<grpc::Slice> slices, payload;
  ASSERT_TRUE(wire.Dump(&slices).ok());
  v1::PrefillResponse message;
  ASSERT_TRUE(DecodeInPlace(wire, message, payload));
  EXPECT_EQ(message.chunk().layer(), 2);
  EXPECT_EQ(message.chunk().payload(), "");
  EXPECT_EQ(payload.at(1).begin(), slices.at(1).begin());
}

TEST(WireTest, AGeneratedStubReceivesAWholeHandOff) {
  Pair pair;
  v1::PrefillService::Stub stub(ConnectToWorker(pair.prefill.address()));
  grpc::ClientContext context;
  const auto call = stub.Prefill(&context);
  ASSERT_TRUE(call->Write(Open(pair.decode, SomeTokens(600))));
  std::vector<int> cursors(3);
  bool has_ended = false;
  for (v1::PrefillResponse message; call->Read(&message);) {
    has_ended = message.has_end();
    if (!message.has_chunk()) continue;
    const v1::KvChunk& chunk = message.chunk();
    const int32_t address[] = {chunk.layer(), 0, 2, cursors.at(chunk.layer()), chunk.num_tokens()};
    EXPECT_EQ(chunk.payload().size(), chunk.num_tokens() * 2 * 2 * 32 * 2);
    EXPECT_EQ(chunk.checksum(), XXH3_64bits_withSeed(chunk.payload().data(), chunk.payload().size(),
                                                     XXH3_64bits(address, sizeof address)));
    cursors[chunk.layer()] += chunk.num_tokens();
  }
  EXPECT_OK(FromGrpc(call->Finish()));
  EXPECT_TRUE(has_ended);
  EXPECT_THAT(cursors, ::testing::Each(600));
}

// A hand-off of 1,000 tokens whose window is far smaller than its KV, so the sender has to wait.
class NarrowCall {
 public:
  explicit NarrowCall(const Pair& pair) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    call_ = v1::PrefillService::Stub(grpc::CreateCustomChannel(pair.prefill.address().ToString(),
                                                               grpc::InsecureChannelCredentials(),
                                                               arguments))
                .Prefill(&context_);
    EXPECT_TRUE(call_->Write(Open(pair.decode, SomeTokens(1000))));
  }

  // Each layer's keys, and its values.
  std::vector<std::string> ReadAll() {
    std::vector<std::string> tensors(3 * 2);
    for (v1::PrefillResponse message; call_->Read(&message);) {
      const std::string& payload = message.chunk().payload();
      tensors.at(2 * message.chunk().layer()).append(payload, 0, payload.size() / 2);
      tensors.at(2 * message.chunk().layer() + 1).append(payload, payload.size() / 2);
    }
    EXPECT_OK(FromGrpc(call_->Finish()));
    return tensors;
  }

 private:
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::PrefillRequest, v1::PrefillResponse>> call_;
};

TEST(WireTest, ASlowReadersPagesStayPinnedWhileOtherPromptsChurnThePool) {
  Pair pair({.num_pages = 80}, {});
  NarrowCall slow(pair);
  ASSERT_TRUE(Eventually([&] { return pair.prefill.stats().totals.num_computed_tokens == 1000; }));
  for (int i = 0; i < 12; ++i) {
    ExpectRemote(pair.decode.Generate(Request(SomeTokens(200, 9 + i))), 199);
  }
  EXPECT_GT(pair.prefill.stats().pages.num_evictions, 80);
  EXPECT_GE(pair.prefill.stats().pages.num_in_use, 63);
  const std::vector<std::string> received = slow.ReadAll();
  EXPECT_EQ(received[5].size(), 1000 * 2 * 32 * 2);
  const Pair fresh;
  EXPECT_TRUE(received == NarrowCall(fresh).ReadAll());
}

TEST(WireTest, ACallerThatStopsReadingIsGivenUpWithAChunkInFlight) {
  Pair pair({.stall_seconds = 1}, {});
  const NarrowCall unread(pair);
  EXPECT_TRUE(Eventually([&] {
    return pair.prefill.Metrics().find("\nkvrelay_handoff_failures_total 1") != std::string::npos;
  }));
  EXPECT_GT(pair.prefill.stats().totals.num_computed_tokens, 0);
  EXPECT_TRUE(pair.prefill.BecomesIdle());
}

}  // namespace
}  // namespace kvrelay::test
