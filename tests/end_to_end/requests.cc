#include "tests/end_to_end/requests.h"

#include <google/protobuf/text_format.h>
#include <grpcpp/channel.h>

#include "common/base/check.h"
#include "common/net/grpc_setup.h"
#include "kvrelay/v1/inference.grpc.pb.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"

namespace kvrelay::test {

v1::GenerateRequest ParseRequest(std::string_view text) {
  v1::GenerateRequest request;
  KVRELAY_CHECK(google::protobuf::TextFormat::MergeFromString(std::string(text), &request));
  return request;
}

v1::GenerateRequest Request(const Tokens& prompt, int max_tokens, std::string_view more) {
  v1::GenerateRequest request = ParseRequest(
      Cat("sampling { temperature: 0 } stopping { ignore_eos: true max_tokens: ", max_tokens, " } ",
          more));
  request.mutable_token_ids()->mutable_ids()->Add(prompt.begin(), prompt.end());
  return request;
}

Client Connect(const std::string& target) {
  return Client::Connect(
             target,
             {.timeout = 2 * kWaitTimeout, .connect_timeout = kWaitTimeout, .retry_timeout = {}})
      .value();
}

v1::GenerateResponse Succeed(const absl::StatusOr<v1::GenerateResponse>& response) {
  EXPECT_OK(response);
  return response.value_or(v1::GenerateResponse());
}

std::future<v1::GenerateResponse> GenerateAsync(const Client& client, v1::GenerateRequest request) {
  return std::async(std::launch::async, [client, request = std::move(request)] {
    return Succeed(client.Generate(request));
  });
}

v1::GenerateResponse Stream(const Client& client, const v1::GenerateRequest& request,
                            std::vector<std::string>* texts) {
  v1::GenerateResponse response;
  EXPECT_OK(client.GenerateStream(request, [&](const v1::GenerateStreamResponse& piece) {
    MergePiece(piece, response);
    for (const v1::Choice& choice : piece.choices()) {
      if (texts) texts->push_back(choice.text());
    }
    return true;
  }));
  return response;
}

std::vector<Tokens> TokensOf(const v1::GenerateResponse& response) {
  std::vector<Tokens> tokens;
  for (const v1::Choice& choice : response.choices()) {
    EXPECT_EQ(choice.index(), tokens.size());
    tokens.emplace_back(choice.token_ids().begin(), choice.token_ids().end());
  }
  return tokens;
}

void ExpectRemote(const v1::GenerateResponse& response, int num_tokens) {
  EXPECT_EQ(response.usage().remote_tokens(), num_tokens);
  EXPECT_EQ(response.usage().fallback(), "");
}

struct Abandonable::Call {
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReader<v1::GenerateStreamResponse>> reader;
};

Abandonable::Abandonable(const std::string& target, const v1::GenerateRequest& request)
    : call_(std::make_unique<Call>()) {
  const auto channel = ConnectToWorker(ParseAddress(target).value());
  call_->reader = v1::InferenceService::NewStub(channel)->GenerateStream(&call_->context, request);
}

Abandonable::~Abandonable() { call_->context.TryCancel(); }

}  // namespace kvrelay::test
