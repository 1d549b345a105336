#include "tests/common/hub/mock_hub.h"

#include <absl/strings/escaping.h>
#include <arpa/inet.h>
#include <openssl/evp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "common/base/check.h"
#include "common/base/status.h"

namespace kvrelay::test {
namespace {

// Returns the text from the end of `start` up to `end`.
std::string Between(const std::string& text, const std::string& start, char end) {
  const size_t found = text.find(start);
  if (found == std::string::npos) return "";
  const size_t first = found + start.size();
  return text.substr(first, text.find(end, first) - first);
}

// What follows the revision, or a redirect's own prefix.
std::string NameIn(const MockRequest& request) {
  const std::string& path = request.path;
  for (const std::string_view prefix : {"/org/model/resolve/", "/api/"}) {
    if (path.starts_with(prefix)) return path.substr(path.find('/', prefix.size()) + 1);
  }
  return path.substr(1);
}

bool IsLarge(const std::string& name) {
  return name.ends_with(".safetensors") || name.ends_with(".gguf");
}

}  // namespace

MockServer::MockServer(Handler handler)
    : handler_(std::move(handler)), listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  KVRELAY_CHECK(bind(listener_, generic, size) == 0 && listen(listener_, 16) == 0 &&
                getsockname(listener_, generic, &size) == 0);
  url_ = Cat("http://127.0.0.1:", ntohs(address.sin_port));
  thread_ = std::thread([this] {
    for (int connection = 0; (connection = accept(listener_, nullptr, nullptr)) >= 0;) {
      Serve(connection);
      close(connection);
    }
  });
}

void MockServer::Stop() {
  if (!thread_.joinable()) return;
  shutdown(listener_, SHUT_RDWR);
  thread_.join();
  close(listener_);
}

std::vector<MockRequest> MockServer::TakeRequests() {
  const std::lock_guard lock(mutex_);
  return std::exchange(requests_, {});
}

void MockServer::Serve(int connection) {
  std::string head;
  char block[4096];
  while (!head.ends_with("\r\n\r\n")) {
    const ssize_t size = recv(connection, block, sizeof block, 0);
    if (size <= 0) return;
    head.append(block, size);
  }
  const MockRequest request{
      Between(head, "", ' '), Between(head, " ", ' '), Between(head, "\nAuthorization: ", '\r'),
      std::strtoul(Between(head, "\nRange: bytes=", '-').c_str(), nullptr, 10)};
  {
    const std::lock_guard lock(mutex_);
    requests_.push_back(request);
  }

  const MockResponse response = handler_(request);
  std::string reply = Cat("HTTP/1.1 ", response.status, " Mock\r\nConnection: close\r\n",
                          "Content-Length: ", response.body.size(), "\r\n");
  for (const auto& [name, value] : response.headers) reply += Cat(name, ": ", value, "\r\n");
  reply += "\r\n";
  if (request.method == "GET") reply += response.body.substr(0, response.cut_after);
  send(connection, reply.data(), reply.size(), MSG_NOSIGNAL);
  if (response.stall) recv(connection, block, sizeof block, 0);
}

std::string MockHub::EtagOf(const std::string& name) const {
  const std::string& contents = files.at(name);
  const bool is_large = IsLarge(name);
  const std::string hashed = is_large ? contents : Cat("blob ", contents.size()) + '\0' + contents;
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned size = 0;
  EVP_Digest(hashed.data(), hashed.size(), digest, &size, is_large ? EVP_sha256() : EVP_sha1(),
             nullptr);
  return absl::BytesToHexString(std::string(digest, digest + size));
}

MockResponse MockHub::AnswerAsHub(const MockRequest& request) const {
  if (request.path.starts_with("/api/resolve-cache/")) return AnswerAsCdn(request);
  if (request.path == "/api/models/org/model/revision/" + commit) {
    std::string siblings;
    for (const auto& [name, contents] : files) {
      siblings += Cat(siblings.empty() ? "" : ",", R"({"rfilename":")", name, R"("})");
    }
    return {200, {}, Cat(R"({"siblings":[)", siblings, "]}")};
  }
  const std::string revision = Between(request.path, "/org/model/resolve/", '/');
  if (revision.empty()) return {401, {{"X-Error-Code", "RepoNotFound"}}};
  if (revision != "main" && revision != "refs%2Fpr%2F1" && revision != commit) {
    return {404, {{"X-Error-Code", "RevisionNotFound"}}};
  }
  const std::string name = NameIn(request);
  if (!files.contains(name)) {
    return {404, {{"X-Error-Code", "EntryNotFound"}, {"X-Repo-Commit", commit}}};
  }
  MockResponse response{307,
                        {{"X-Repo-Commit", commit},
                         {"X-Linked-Etag", Cat("\"", EtagOf(name), "\"")},
                         {"Location", Cat("/api/resolve-cache/", name)}},
                        "Redirecting"};
  if (IsLarge(name)) {
    response.status = 302;
    response.headers["Location"] = Cat(cdn.url(), "/", name);
    response.headers["X-Linked-Size"] = Cat(files.at(name).size());
  }
  return response;
}

MockResponse MockHub::AnswerAsCdn(const MockRequest& request) const {
  return {request.offset > 0 ? 206 : 200,
          {{"ETag", "\"not-a-checksum\""}},
          files.at(NameIn(request)).substr(request.offset)};
}

}  // namespace kvrelay::test
