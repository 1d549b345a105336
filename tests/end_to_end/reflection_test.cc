// What generic tools such as grpcurl and Kubernetes probes rely on.
#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <future>

#include "common/net/convert.h"
#include "tests/end_to_end/workers.h"
#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

// Sends a message of one string field, and returns the bytes of the one reply.
std::string Call(const Address& address, const std::string& method, int field,
                 const std::string& value) {
  grpc::Slice slice(
      std::string{static_cast<char>(field << 3 | 2), static_cast<char>(value.size())} + value);
  const grpc::ByteBuffer request(&slice, 1);
  grpc::ByteBuffer response;
  grpc::ClientContext context;
  std::promise<absl::Status> outcome;
  grpc::GenericStub stub(ConnectToWorker(address));
  stub.UnaryCall(&context, method, {}, &request, &response,
                 [&](const grpc::Status& status) { outcome.set_value(FromGrpc(status)); });
  EXPECT_OK(outcome.get_future().get());
  return response.DumpToSingleSlice(&slice).ok() ? std::string(slice.begin(), slice.end()) : "";
}

TEST(ReflectionTest, BothWorkersAreHealthyAndDescribeEveryServiceThatTheyList) {
  const Pair pair;
  for (const auto& [address, service] :
       {std::pair(pair.prefill.address(), "kvrelay.v1.PrefillService"),
        {pair.decode.address(), "kvrelay.v1.InferenceService"}}) {
    for (const char* name : {"", service}) {
      constexpr char kServing[] = "\x08\x01";
      EXPECT_EQ(Call(address, "/grpc.health.v1.Health/Check", /*field=*/1, name), kServing);
    }
    for (const char* symbol : {"grpc.health.v1.Health", service}) {
      EXPECT_THAT(Call(address, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
                       /*field=*/4, symbol),
                  ::testing::HasSubstr(".proto"));
    }
  }
}

}  // namespace
}  // namespace kvrelay::test
