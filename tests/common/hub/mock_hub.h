#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace kvrelay::test {

struct MockRequest {
  std::string method;
  std::string path;
  std::string authorization;
  size_t offset = 0;
};

struct MockResponse {
  int status = 200;
  std::map<std::string, std::string> headers;
  std::string body;
  // Sends only this much of the body, and then hangs up or, with `stall`, falls silent.
  size_t cut_after = std::string::npos;
  bool stall = false;
};

// An HTTP server on loopback that takes one request at a time.
class MockServer {
 public:
  using Handler = std::function<MockResponse(const MockRequest&)>;

  explicit MockServer(Handler handler);
  ~MockServer() { Stop(); }

  // Connections are refused afterwards.
  void Stop();
  const std::string& url() const { return url_; }
  // Returns the requests that have arrived since the last call.
  std::vector<MockRequest> TakeRequests();

 private:
  void Serve(int connection);

  Handler handler_;
  int listener_;
  std::string url_;
  std::mutex mutex_;
  std::vector<MockRequest> requests_;
  std::thread thread_;
};

// Serves the model org/model as the hub does: weights through a redirect to a second server, other
// files through a relative one. Change its members only while no request is running.
struct MockHub {
  MockResponse AnswerAsHub(const MockRequest& request) const;
  MockResponse AnswerAsCdn(const MockRequest& request) const;
  std::string EtagOf(const std::string& name) const;

  std::string commit = std::string(40, 'a');
  std::map<std::string, std::string> files;
  // May change any answer of its server.
  std::function<void(const MockRequest&, MockResponse&)> tamper_hub;
  std::function<void(const MockRequest&, MockResponse&)> tamper_cdn;

  MockServer cdn{[this](const MockRequest& request) {
    MockResponse response = AnswerAsCdn(request);
    if (tamper_cdn) tamper_cdn(request, response);
    return response;
  }};
  MockServer hub{[this](const MockRequest& request) {
    MockResponse response = AnswerAsHub(request);
    if (tamper_hub) tamper_hub(request, response);
    return response;
  }};
};

}  // namespace kvrelay::test
