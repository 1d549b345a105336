#include <absl/strings/strip.h>
#include <curl/curl.h>

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "bench/load/headline.h"
#include "bench/load/openai_stream.h"
#include "common/base/ca_bundle.h"
#include "common/base/json.h"
#include "common/base/status.h"

namespace kvrelay::load {
namespace {

constexpr size_t kMaxPlainBodyBytes = 1 << 20;
constexpr std::chrono::seconds kListingTimeout(10);

using Headers = std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)>;

struct Server {
  std::string base;  // The URL up to and including "/v1".
  Headers headers;
  ClientOptions client;
};

// One HTTP request. The body of the reply is kept if there is no call to stream it to, or if the
// status is an error.
struct Transfer {
  Transfer(const Server& server, const char* path, Duration timeout, Call* streamed)
      : call(streamed) {
    if (call) stream.emplace(*call);
    curl_easy_setopt(handle.get(), CURLOPT_URL, (server.base + path).c_str());
    curl_easy_setopt(handle.get(), CURLOPT_HTTPHEADER, server.headers.get());
    const std::string& ca = server.client.tls_ca.empty() ? SystemCaBundle() : server.client.tls_ca;
    for (const auto& [option, file] : {std::pair{CURLOPT_CAINFO, &ca},
                                       {CURLOPT_SSLCERT, &server.client.tls_cert},
                                       {CURLOPT_SSLKEY, &server.client.tls_key}}) {
      if (!file->empty()) curl_easy_setopt(handle.get(), option, file->c_str());
    }
    curl_easy_setopt(handle.get(), CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle.get(), CURLOPT_PROXY,
                     "");  // A proxy from the environment would distort the times.
    curl_easy_setopt(handle.get(), CURLOPT_TIMEOUT_MS, static_cast<long>(ToMillis(timeout)));
    curl_easy_setopt(handle.get(), CURLOPT_WRITEFUNCTION, &Transfer::OnBytes);
    curl_easy_setopt(handle.get(), CURLOPT_WRITEDATA, this);
  }

  long status() const {
    long code = 0;
    curl_easy_getinfo(handle.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  static size_t OnBytes(char* data, size_t /*item_size*/, size_t size, void* context) {
    auto& self = *static_cast<Transfer*>(context);
    if (self.stream && self.status() == 200) {
      self.stream->Feed({data, size});
    } else if (self.body.size() < kMaxPlainBodyBytes) {
      self.body.append(data, size);
    }
    return size;
  }

  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle{curl_easy_init(),
                                                                   curl_easy_cleanup};
  Call* const call;
  std::optional<OpenAiStream> stream;
  std::string body;
};

// Runs all requests on one thread.
class HttpTarget final : public Target {
 public:
  HttpTarget(Server server, std::string model, Duration timeout)
      : Target({model, DescribeMachine(server.base)}),
        server_(std::move(server)),
        model_(std::move(model)),
        timeout_(timeout) {}

  void Start(Call& call) override {
    const char* const path = call.messages.empty() ? "/completions" : "/chat/completions";
    auto transfer = std::make_unique<Transfer>(server_, path, timeout_, &call);
    curl_easy_setopt(transfer->handle.get(), CURLOPT_COPYPOSTFIELDS,
                     OpenAiBody(call, model_).c_str());
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(transfer));
    curl_multi_wakeup(multi_.get());
  }

  void CancelAll() override {
    is_cancelled_ = true;
    curl_multi_wakeup(multi_.get());
  }

 private:
  void Work(const std::stop_token& stop) {
    const std::stop_callback wake(stop, [this] { curl_multi_wakeup(multi_.get()); });
    for (int count = 0; !stop.stop_requested();
         curl_multi_poll(multi_.get(), nullptr, 0, 1000, nullptr)) {
      std::unique_lock lock(mutex_);
      std::vector<std::unique_ptr<Transfer>> added = std::exchange(waiting_, {});
      lock.unlock();
      for (std::unique_ptr<Transfer>& transfer : added) {
        CURL* const handle = transfer->handle.get();
        transfer->call->NoteSent();
        curl_multi_add_handle(multi_.get(), handle);
        open_[handle] = std::move(transfer);
      }
      curl_multi_perform(multi_.get(), &count);
      while (const CURLMsg* message = curl_multi_info_read(multi_.get(), &count))
        End(message->easy_handle, message->data.result);
      while (is_cancelled_ && !open_.empty()) End(open_.begin()->first, CURLE_ABORTED_BY_CALLBACK);
    }
  }

  void End(CURL* handle, CURLcode result) {
    const std::unique_ptr<Transfer> transfer = std::move(open_.extract(handle).mapped());
    Call& call = *transfer->call;
    const long status = transfer->status();
    if (status != 0 && status != 200) call.Fail(Cat("http ", status), OpenAiError(transfer->body));
    if (result != CURLE_OK) {
      const char* const kind = status == 0 ? "connection" : "broken stream";
      call.Fail(result == CURLE_OPERATION_TIMEDOUT ? "timeout"
                : is_cancelled_                    ? "cancelled"
                                                   : kind,
                curl_easy_strerror(result));
    }
    curl_multi_remove_handle(multi_.get(), handle);
    call.End();
  }

  const Server server_;
  const std::string model_;
  const Duration timeout_;
  const std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi_{curl_multi_init(),
                                                                     curl_multi_cleanup};
  std::map<CURL*, std::unique_ptr<Transfer>> open_;
  std::atomic<bool> is_cancelled_ = false;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Transfer>> waiting_;
  std::jthread thread_{[this](const std::stop_token& stop) { Work(stop); }};
};

std::string BaseOf(absl::string_view url) {
  for (const char* suffix : {"/", "/completions", "/chat", "/v1"})
    absl::ConsumeSuffix(&url, suffix);
  return Cat(url, "/v1");
}

absl::StatusOr<std::string> ModelAt(const Server& server, const std::string& given) {
  const std::string& base = server.base;
  Transfer listing(server, "/models", kListingTimeout, nullptr);
  if (const CURLcode result = curl_easy_perform(listing.handle.get()); result != CURLE_OK) {
    return Error(absl::StatusCode::kUnavailable, "no server answers at ", base, ": ",
                 curl_easy_strerror(result));
  }
  if (!given.empty()) return given;
  const Json models = Json::parse(listing.body, nullptr, /*allow_exceptions=*/false);
  const Json::json_pointer first("/data/0/id");
  if (models.contains(first) && models[first].is_string()) return models[first].get<std::string>();
  return InvalidArgument(
      base, "/models answers ", listing.status(),
      " and lists no model; give --model-name, or check --target and --api-key-file");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Target>> ConnectOverHttp(const Options& options) {
  curl_global_init(CURL_GLOBAL_DEFAULT);
  Headers headers(curl_slist_append(nullptr, "Content-Type: application/json"),
                  curl_slist_free_all);
  curl_slist_append(headers.get(), "Expect:");  // Waiting for 100 Continue costs a round trip.
  KVRELAY_ASSIGN_OR_RETURN(ClientOptions client, ClientOptionsOf(options));
  if (!client.api_key.empty())
    curl_slist_append(headers.get(), Cat("Authorization: Bearer ", client.api_key).c_str());
  Server server{BaseOf(options.target), std::move(headers), std::move(client)};
  KVRELAY_ASSIGN_OR_RETURN(std::string model, ModelAt(server, options.model));
  return std::make_unique<HttpTarget>(std::move(server), std::move(model), options.timeout);
}

}  // namespace kvrelay::load
