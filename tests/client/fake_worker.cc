#include "tests/client/fake_worker.h"

#include <arpa/inet.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>
#include <unistd.h>

#include <thread>

#include "common/base/check.h"
#include "common/base/status.h"
#include "kvrelay/v1/inference.grpc.pb.h"

namespace kvrelay::test {
namespace {

void AddChoice(const v1::GenerateRequest& request, int index, const std::string& text, bool is_last,
               v1::Choice& choice) {
  choice.set_index(index);
  choice.set_text(text);
  for (const char byte : text) {
    choice.add_token_ids(byte);
    if (!request.has_logprobs()) continue;
    v1::TokenLogprob& sampled = *choice.add_logprobs()->mutable_sampled();
    sampled.set_token_id(byte);
    sampled.set_logprob(-0.1f);
  }
  if (!is_last) return;
  choice.set_finish_reason(index == 0 ? v1::FINISH_REASON_STOP : v1::FINISH_REASON_LENGTH);
}

template <typename Response>
void SetTotals(Response& response) {
  response.set_request_id("r1");
  response.set_seed(UINT64_MAX);
  response.mutable_usage()->set_prompt_tokens(40);
  response.mutable_usage()->set_remote_tokens(39);
  response.mutable_usage()->set_kv_bytes_received(int64_t{5} << 30);
  response.mutable_usage()->set_fallback("peer lost");
  response.mutable_timing()->set_prefill_ms(12.5);
}

}  // namespace

class FakeWorker::Service : public v1::InferenceService::Service {
 public:
  grpc::Status Generate(grpc::ServerContext* context, const v1::GenerateRequest* request,
                        v1::GenerateResponse* response) override {
    for (int i = 0; i < std::max(request->n(), 1); ++i) {
      AddChoice(*request, i, Cat("hello ", i), true, *response->add_choices());
    }
    SetTotals(*response);
    return Misbehave(*context, *request);
  }

  grpc::Status GenerateStream(grpc::ServerContext* context, const v1::GenerateRequest* request,
                              grpc::ServerWriter<v1::GenerateStreamResponse>* writer) override {
    for (const bool is_last : {false, true}) {
      for (int i = std::max(request->n(), 1) - 1; i >= 0; --i) {
        v1::GenerateStreamResponse piece;
        AddChoice(*request, i, is_last ? Cat("lo ", i) : "hel", is_last, *piece.add_choices());
        if (is_last) SetTotals(piece);
        writer->Write(piece);
      }
      if (grpc::Status status = Misbehave(*context, *request); !status.ok()) return status;
    }
    return grpc::Status::OK;
  }

  grpc::Status Tokenize(grpc::ServerContext*, const v1::TokenizeRequest* request,
                        v1::TokenizeResponse* response) override {
    for (const uint8_t byte : request->text()) response->add_token_ids(byte);
    return grpc::Status::OK;
  }

  std::string address;
  std::unique_ptr<grpc::Server> server;

 private:
  static grpc::Status Misbehave(const grpc::ServerContext& context,
                                const v1::GenerateRequest& request) {
    if (request.text() == "fail") return {grpc::RESOURCE_EXHAUSTED, "no room"};
    if (request.text() != "hang") return grpc::Status::OK;
    while (!context.IsCancelled()) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    return grpc::Status::CANCELLED;
  }
};

FakeWorker::FakeWorker() : service_(std::make_unique<Service>()) {
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.SetMaxReceiveMessageSize(-1);
  builder.RegisterService(service_.get());
  service_->server = builder.BuildAndStart();
  KVRELAY_CHECK(port != 0);
  service_->address = Cat("127.0.0.1:", port);
}

// Waits for every call, so a request that was never cancelled hangs its test.
FakeWorker::~FakeWorker() { service_->server->Shutdown(); }

const std::string& FakeWorker::address() const { return service_->address; }

ClosedPort::ClosedPort() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  KVRELAY_CHECK(bind(socket_, generic, size) == 0 && getsockname(socket_, generic, &size) == 0);
  address_ = Cat("127.0.0.1:", ntohs(address.sin_port));
}

ClosedPort::~ClosedPort() { close(socket_); }

}  // namespace kvrelay::test
