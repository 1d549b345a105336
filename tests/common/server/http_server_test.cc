// Tests of the HTTP server alone, answered from other threads so that the sanitizers see races.
#include "common/server/http_server.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <memory>

#include "common/base/check.h"
#include "common/base/work_queue.h"
#include "tests/support/status.h"
#include "tests/support/threads.h"

namespace kvrelay::test {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

constexpr int kNumClients = 8;
constexpr int kNumRounds = 20;

// A connection to a port of 127.0.0.1, which is closed when this goes.
class Client {
 public:
  Client(const HttpServer& server, std::string_view request) {
    const sockaddr_in address{AF_INET, htons(server.address().port), {htonl(INADDR_LOOPBACK)}};
    const timeval timeout{kWaitTimeout.count()};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    KVRELAY_CHECK(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) ==
                  0);
    send(socket_, request.data(), request.size(), MSG_NOSIGNAL);
  }
  Client(const Client&) = delete;
  ~Client() { close(socket_); }

  // Reads until `end` has come, or the server closes.
  std::string ReadThrough(std::string_view end) const {
    std::string text;
    for (char byte = 0; !text.ends_with(end) && recv(socket_, &byte, 1, 0) == 1;) text += byte;
    return text;
  }

 private:
  const int socket_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
};

std::string Post(std::string_view path, std::string_view body) {
  return Cat("POST ", path, " HTTP/1.1\r\nContent-Length: ", body.size(), "\r\n\r\n", body);
}

class HttpServerTest : public testing::Test {
 protected:
  static void OnEveryClient(const std::function<void(const std::string& name)>& round) {
    std::vector<std::jthread> clients;
    for (int client = 0; client < kNumClients; ++client) {
      clients.emplace_back([&, client] {
        for (int i = 0; i < kNumRounds; ++i) round(Cat("<", client, ".", i, ">"));
      });
    }
  }

  // Echoes the body: whole, in a stream, or in a stream that goes on until the client leaves.
  void Answer(HttpExchange& exchange) {
    const HttpRequest& request = exchange.request();
    if (request.path == "/whole") return exchange.Reply({200, request.body});
    exchange.Begin({200, "start"});
    exchange.Write(request.body);
    if (request.path == "/endless") {
      num_hang_ups_ += Eventually([&] {
        exchange.Write("more");
        return exchange.hung_up().stop_requested();
      });
    }
    exchange.End();
  }

  std::atomic<int> num_hang_ups_ = 0;
  const std::unique_ptr<HttpServer> server_ =
      HttpServer::Start({"127.0.0.1", 0}, [this](const std::shared_ptr<HttpExchange>& exchange) {
        KVRELAY_CHECK(answers_.Submit([this, exchange] { Answer(*exchange); }));
      }).value();
  WorkQueue answers_{kNumClients, /*max_waiting=*/1000};  // Destroyed before the server.
};

TEST_F(HttpServerTest, PipelinedRequestsOfManyClientsGetTheirOwnAnswersInOrder) {
  OnEveryClient([&](const std::string& name) {
    const Client client(*server_, Post("/stream", name) + Post("/whole", name + "!"));
    EXPECT_THAT(client.ReadThrough("\r\n0\r\n\r\n"), HasSubstr(Cat("\r\n", name, "\r\n")));
    EXPECT_THAT(client.ReadThrough("!"), testing::EndsWith(Cat("\r\n\r\n", name, "!")));
  });
}

TEST_F(HttpServerTest, EveryClientThatLeavesInMidStreamIsNoticed) {
  OnEveryClient([&](const std::string& name) {
    EXPECT_THAT(Client(*server_, Post("/endless", name)).ReadThrough("more"), HasSubstr(name));
  });
  EXPECT_TRUE(Eventually([&] { return num_hang_ups_ == kNumClients * kNumRounds; }));
}

TEST_F(HttpServerTest, BrokenAndOversizedRequestsAreRefusedWhileOthersAreServed) {
  OnEveryClient([&](const std::string& name) {
    const Client unfinished(*server_, Post("/whole", name).substr(0, 30));
    EXPECT_THAT(Client(*server_, "no HTTP\r\n\r\n").ReadThrough("\n"), StartsWith("HTTP/1.1 400"));
    const Client large(
        *server_,
        Cat("POST /whole HTTP/1.1\r\nContent-Length: ", HttpServer::kMaxBodyBytes + 1, "\r\n\r\n"));
    EXPECT_THAT(large.ReadThrough("\n"), StartsWith("HTTP/1.1 413"));
    EXPECT_THAT(Client(*server_, Post("/whole", name)).ReadThrough(name), HasSubstr(name));
  });
}

TEST(HttpExchangeTest, ADelayedTaskRunsUnlessItIsReplacedOrTheAnswerEnds) {
  const auto held = std::make_shared<int>();
  const auto server = HttpServer::Start({"127.0.0.1", 0}, [&](const auto& exchange) {
                        exchange->Begin({200, "start"});
                        exchange->PostAfter(std::chrono::hours(1), [held] {});
                        exchange->PostAfter(Duration::zero(), [exchange, &held] {
                          exchange->PostAfter(std::chrono::hours(1), [held] {});
                          exchange->Write("late");
                          exchange->End();
                        });
                      }).value();
  const Client client(*server, Post("/", ""));
  EXPECT_THAT(client.ReadThrough("\r\n0\r\n\r\n"), HasSubstr("late"));
  EXPECT_TRUE(Eventually([&] { return held.use_count() == 1; }));
}

TEST(HttpExchangeTest, WhenSentWaitsForAReaderUntilItLeaves) {
  std::atomic<int> num_sent = 0;
  const auto server = HttpServer::Start({"127.0.0.1", 0}, [&](const auto& exchange) {
                        exchange->Begin({200, "start"});
                        exchange->WhenSent([exchange, &num_sent] {
                          ++num_sent;
                          // Far more than the buffers of two sockets hold.
                          exchange->Write("large" + std::string(48 << 20, '.'));
                          exchange->WhenSent([exchange, &num_sent] {
                            ++num_sent;
                            exchange->End();
                          });
                        });
                      }).value();
  {
    const Client client(*server, Post("/", ""));
    EXPECT_THAT(client.ReadThrough("large"), HasSubstr("start"));
    EXPECT_EQ(num_sent, 1);
  }
  EXPECT_TRUE(Eventually([&] { return num_sent == 2; }));
}

TEST(HttpServerErrorsTest, ABodyPastTheLimitIsRefusedInTheShapeOfItsPath) {
  const ErrorShapeFinder finder = [](const HttpRequest& request) -> ErrorShape {
    if (request.path != "/own") return nullptr;
    return [](const HttpFailure& failure) { return Cat("{own ", failure.status, "}"); };
  };
  const auto server =
      HttpServer::Start({"127.0.0.1", 0}, [](const auto&) {}, {.error_shape = finder}).value();
  const auto refusal = [&](std::string_view path) {
    return Client(*server, Cat("POST ", path, " HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n"))
        .ReadThrough("}");
  };
  EXPECT_THAT(refusal("/own?a=b"), HasSubstr("{own 413}"));
  EXPECT_THAT(refusal("/other"), HasSubstr("invalid_request_error"));
}

TEST(HttpServerErrorsTest, AnAbortedAnswerLacksItsLastChunk) {
  const auto server = HttpServer::Start({"127.0.0.1", 0}, [](const auto& exchange) {
                        exchange->Begin({200, "start"});
                        exchange->WhenSent([exchange] { exchange->Abort(); });
                      }).value();
  EXPECT_THAT(Client(*server, Post("/", "")).ReadThrough("0\r\n\r\n"),
              testing::EndsWith("start\r\n"));
}

}  // namespace
}  // namespace kvrelay::test
