// Making requests and reading replies, in few words.
#pragma once

#include <future>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "client/client.h"
#include "common/base/token.h"

namespace kvrelay::test {

using Tokens = std::vector<Token>;

// Exactly `max_tokens` greedy tokens after `prompt`. `more` is merged in, in protobuf's text
// format.
v1::GenerateRequest Request(const Tokens& prompt, int max_tokens = 4, std::string_view more = "");

// From protobuf's text format alone.
v1::GenerateRequest ParseRequest(std::string_view text);

Client Connect(const std::string& target);

// Fails the test if there is no response.
v1::GenerateResponse Succeed(const absl::StatusOr<v1::GenerateResponse>& response);

std::future<v1::GenerateResponse> GenerateAsync(const Client& client, v1::GenerateRequest request);

// The merged stream. `texts` gets the text of each choice in each piece.
v1::GenerateResponse Stream(const Client& client, const v1::GenerateRequest& request,
                            std::vector<std::string>* texts = nullptr);

std::vector<Tokens> TokensOf(const v1::GenerateResponse& response);

// Expects that this many tokens' KV came from a prefill worker, without a fallback.
void ExpectRemote(const v1::GenerateResponse& response, int num_tokens);

// A streaming request that nobody reads. It is cancelled when this goes.
class Abandonable {
 public:
  Abandonable(const std::string& target, const v1::GenerateRequest& request);
  ~Abandonable();

 private:
  struct Call;
  const std::unique_ptr<Call> call_;
};

}  // namespace kvrelay::test
