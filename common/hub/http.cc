#include "common/hub/http.h"

#include <absl/strings/ascii.h>
#include <curl/curl.h>

#include "common/base/ca_bundle.h"
#include "common/base/check.h"
#include "common/base/clock.h"
#include "common/base/status.h"
#include "common/base/version.h"

namespace kvrelay::hub {
namespace {

// What libcurl's callbacks share during one request.
struct Exchange {
  CURL* curl;
  const BodySink* sink;
  Duration stall_timeout;
  TimePoint last_byte = Clock::now();
  HttpResponse response;
  absl::Status failure;
};

size_t OnHeader(char* data, size_t /*item_size*/, size_t size, void* context) {
  auto& exchange = *static_cast<Exchange*>(context);
  exchange.last_byte = Clock::now();
  const absl::string_view line(data, size);
  if (line.substr(0, 5) == "HTTP/") {
    long status = 0;
    curl_easy_getinfo(exchange.curl, CURLINFO_RESPONSE_CODE, &status);
    exchange.response = {.status = static_cast<int>(status)};
  } else if (const size_t colon = line.find(':'); colon != absl::string_view::npos) {
    exchange.response.headers[absl::AsciiStrToLower(line.substr(0, colon))] =
        Cat(absl::StripAsciiWhitespace(line.substr(colon + 1)));
  }
  return size;
}

size_t OnBody(char* data, size_t /*item_size*/, size_t size, void* context) {
  auto& exchange = *static_cast<Exchange*>(context);
  if (exchange.sink != nullptr && exchange.response.IsSuccess()) {
    exchange.failure = (*exchange.sink)(exchange.response, {data, size});
  }
  exchange.last_byte = Clock::now();
  return exchange.failure.ok() ? size : 0;
}

int OnTick(void* context, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  auto& exchange = *static_cast<Exchange*>(context);
  if (Clock::now() - exchange.last_byte < exchange.stall_timeout) return 0;
  exchange.failure = Error(absl::StatusCode::kUnavailable, "nothing arrived for ",
                           ToSeconds(exchange.stall_timeout), " s");
  return 1;
}

CURL* NewHandle() {
  static const bool initialized = curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK;
  CURL* curl = initialized ? curl_easy_init() : nullptr;
  KVRELAY_CHECK(curl != nullptr);
  return curl;
}

std::string UrlPart(CURLU* url, CURLUPart part) {
  char* text = nullptr;
  if (curl_url_get(url, part, &text, CURLU_DEFAULT_PORT) != CURLUE_OK) return "";
  std::string result = absl::AsciiStrToLower(text);
  curl_free(text);
  return result;
}

}  // namespace

std::string OriginOf(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  const std::string scheme = UrlPart(parsed.get(), CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return "";
  return Cat(scheme, "://", UrlPart(parsed.get(), CURLUPART_HOST), ":",
             UrlPart(parsed.get(), CURLUPART_PORT));
}

std::string HttpResponse::Header(const std::string& name) const {
  const auto header = headers.find(name);
  return header == headers.end() ? "" : header->second;
}

HttpClient::HttpClient(HubOptions options)
    : options_(std::move(options)), curl_(NewHandle(), curl_easy_cleanup) {}

absl::StatusOr<HttpResponse> HttpClient::Head(const std::string& url) {
  return Send(url, 0, nullptr);
}

absl::StatusOr<HttpResponse> HttpClient::Get(const std::string& url, int64_t offset,
                                             const BodySink& sink) {
  return Send(url, offset, &sink);
}

absl::StatusOr<HttpResponse> HttpClient::Send(const std::string& url, int64_t offset,
                                              const BodySink* sink) {
  const std::string origin = OriginOf(url);
  if (origin.empty()) return InvalidArgument("\"", url, "\" is not an http:// or https:// URL");

  // With compression, sizes and ranges would not be those of the file.
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Accept-Encoding: identity"), curl_slist_free_all);
  if (offset > 0) curl_slist_append(headers.get(), Cat("Range: bytes=", offset, "-").c_str());
  if (!options_.token.empty() && origin == OriginOf(options_.endpoint)) {
    curl_slist_append(headers.get(), Cat("Authorization: Bearer ", options_.token).c_str());
  }

  CURL* curl = curl_.get();
  Exchange exchange{curl, sink, options_.stall_timeout};
  char cause[CURL_ERROR_SIZE] = "";
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_NOBODY, sink == nullptr ? 1L : 0L);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, Cat("kvrelay/", Version()).c_str());
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS,
                   static_cast<long>(options_.connect_timeout.count()));
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, cause);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, OnHeader);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &exchange);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, OnBody);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &exchange);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, OnTick);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &exchange);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  const std::string ca_bundle = options_.ca_bundle.empty() ? SystemCaBundle() : options_.ca_bundle;
  if (!ca_bundle.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, ca_bundle.c_str());

  const CURLcode code = curl_easy_perform(curl);
  char* redirect = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) exchange.response.redirect = redirect;
  curl_easy_reset(curl);  // Forgets the pointers into this frame, and keeps the connections.

  KVRELAY_RETURN_IF_ERROR(exchange.failure);
  if (code != CURLE_OK) {
    return absl::UnavailableError(*cause != '\0' ? cause : curl_easy_strerror(code));
  }
  return std::move(exchange.response);
}

std::string EscapeUrl(const std::string& text) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  KVRELAY_CHECK(escaped != nullptr);
  return escaped.get();
}

}  // namespace kvrelay::hub
