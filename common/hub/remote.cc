#include "common/hub/remote.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <filesystem>
#include <thread>
#include <utility>

#include "common/base/clock.h"
#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/hub/model_id.h"

namespace kvrelay::hub {
namespace {

using absl::StatusCode;

constexpr int kMaxRedirects = 10;
// How long a start waits for the hub if the cache already has the model.
constexpr std::chrono::milliseconds kTimeoutIfCached{5'000};
// The hub's rate limits last five minutes. If a server asks for a far longer wait, the start fails.
constexpr std::chrono::seconds kMaxAskedWait = std::chrono::minutes(15);
constexpr size_t kMaxQuotedBytes = 500;
constexpr size_t kMaxListingBytes = 32 << 20;

HubOptions WithShortTimeouts(HubOptions options) {
  options.connect_timeout = std::min(options.connect_timeout, kTimeoutIfCached);
  options.stall_timeout = std::min(options.stall_timeout, kTimeoutIfCached);
  return options;
}

absl::Status TooManyRedirects() {
  return Error(StatusCode::kFailedPrecondition, "more than ", kMaxRedirects, " redirects");
}

bool IsTransient(int status) { return status == 408 || status == 429 || status >= 500; }

// The seconds until an exhausted limit is lifted, from a header such as `"resolvers";r=0;t=55`. The
// header comes with every response, so a limit with requests remaining explains nothing.
std::optional<int> SecondsUntilReset(const std::string& header) {
  std::optional<int> longest;
  for (const absl::string_view limit : absl::StrSplit(header, ',')) {
    int num_remaining = -1, seconds = -1;
    for (const absl::string_view parameter : absl::StrSplit(limit, ';')) {
      const std::pair<absl::string_view, absl::string_view> parts = absl::StrSplit(parameter, '=');
      const absl::string_view key = absl::StripAsciiWhitespace(parts.first);
      int value = 0;
      if (!absl::SimpleAtoi(parts.second, &value)) continue;
      if (key == "r") num_remaining = value;
      if (key == "t") seconds = value;
    }
    if (num_remaining == 0 && seconds >= 0) longest = std::max(longest.value_or(0), seconds);
  }
  return longest;
}

// Returns how long a busy server asks us to wait, if it says.
std::optional<std::chrono::seconds> AskedWait(const HttpResponse& response) {
  const std::optional<int> reset = SecondsUntilReset(response.Header("ratelimit"));
  if (response.status == 429 && reset) return std::chrono::seconds(*reset);
  int seconds = 0;
  if (!absl::SimpleAtoi(response.Header("retry-after"), &seconds) || seconds < 0) {
    return std::nullopt;
  }
  return std::chrono::seconds(seconds);
}

// The server's own explanation, safe to print, as " (it says: ...)". Empty if it gave none.
std::string QuoteExplanation(const HttpResponse& response) {
  std::string text = response.Header("x-error-message").substr(0, kMaxQuotedBytes);
  std::ranges::replace_if(
      text, [](unsigned char c) { return !absl::ascii_isprint(c); }, '?');
  return text.empty() ? "" : Cat(" (it says: ", text, ")");
}

std::string BareEtag(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

}  // namespace

RemoteRepo::RemoteRepo(std::string repo, const HubOptions& options, bool is_cached)
    : repo_(std::move(repo)), options_(options), http_(options), gives_up_quickly_(is_cached) {
  while (options_.endpoint.ends_with('/')) options_.endpoint.pop_back();
}

absl::StatusOr<std::string> RemoteRepo::ResolveRevision(const std::string& revision) {
  // Unlike the listing API, a file's URL also tells whether the model is gated, and every mirror
  // serves it.
  KVRELAY_ASSIGN_OR_RETURN(const HttpResponse response,
                           HeadWithRetries(UrlOf(revision, "config.json"), "x-repo-commit"));
  const std::string code = response.Header("x-error-code");
  if (code == "RevisionNotFound") {
    return Error(StatusCode::kNotFound, "it has no branch, tag or commit \"", revision, "\"");
  }
  if (response.status >= 400 && code != "EntryNotFound") return Refusal(response);
  std::string commit = response.Header("x-repo-commit");
  if (!IsCommit(commit)) {
    return Error(StatusCode::kFailedPrecondition, options_.endpoint,
                 " named no valid commit, so it is not a model hub; check HF_ENDPOINT");
  }
  return commit;
}

absl::StatusOr<Lookup> RemoteRepo::Find(const std::string& commit, const std::string& name) {
  RemoteFile file{.name = name, .url = UrlOf(commit, name)};
  const auto is_bare_404 = [](const HttpResponse& response) {
    return response.status == 404 && response.Header("x-error-code").empty();
  };
  KVRELAY_ASSIGN_OR_RETURN(HttpResponse response, HeadWithRetries(file.url, "x-linked-size"));
  if (is_bare_404(response)) {
    // A missing file can change the model's answers, so one stray 404 from a proxy is not believed.
    KVRELAY_ASSIGN_OR_RETURN(response, HeadWithRetries(file.url, "x-linked-size"));
  }
  if (is_bare_404(response)) return Lookup{};
  if (response.Header("x-error-code") == "EntryNotFound") return Lookup{.is_surely_absent = true};
  if (response.status >= 400) return Refusal(response);

  file.etag = BareEtag(
      response.Header(response.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag"));
  if (!IsPlainName(file.etag)) {
    return Error(StatusCode::kFailedPrecondition, options_.endpoint, " gave ", name,
                 " an unusable etag (\"", file.etag, "\"); check HF_ENDPOINT");
  }
  std::string size = response.Header("x-linked-size");
  if (size.empty() && response.IsSuccess()) size = response.Header("content-length");
  // Some servers answer every HEAD with a length of 0.
  if (int64_t size_bytes = 0; absl::SimpleAtoi(size, &size_bytes) && size_bytes > 0) {
    file.size_bytes = size_bytes;
  }
  return Lookup{.file = std::move(file)};
}

absl::Status RemoteRepo::Read(const RemoteFile& file, int64_t offset, const Sink& sink) {
  int64_t num_received = 0;
  const BodySink forward = [&](const HttpResponse& response, std::string_view bytes) {
    const int64_t position = (response.status == 206 ? offset : 0) + num_received;
    num_received += std::ssize(bytes);
    return sink(position, bytes);
  };
  std::string url = file.url;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    KVRELAY_ASSIGN_OR_RETURN(const HttpResponse response, http_.Get(url, offset, forward));
    if (response.redirect.empty()) {
      if (response.IsSuccess()) return absl::OkStatus();
      if (response.status == 416) {
        return Error(StatusCode::kDataLoss, "the server has no bytes from ", offset, " on");
      }
      if (IsTransient(response.status)) busy_response_ = response;
      if (hop == 0 || IsTransient(response.status)) return Refusal(response);
      // The URL's query is a signature, so it is left out of the message.
      return Error(StatusCode::kFailedPrecondition, "the hub redirects to ",
                   url.substr(0, url.find('?')), ", which answered HTTP ", response.status,
                   "; check that no proxy or firewall blocks it");
    }
    url = response.redirect;
  }
  return TooManyRedirects();
}

absl::Status RemoteRepo::ReadWithRetries(const RemoteFile& file, const Sink& sink) {
  for (int num_failures = 1;; ++num_failures) {
    absl::Status status = Read(file, /*offset=*/0, sink);
    if (!WaitToRetry(status, num_failures)) return status;
  }
}

absl::StatusOr<std::vector<std::string>> RemoteRepo::ListFiles(const std::string& commit) {
  std::string text;
  const Sink sink = [&](int64_t offset, std::string_view bytes) {
    text.resize(offset);
    text += bytes;
    return text.size() <= kMaxListingBytes ? absl::OkStatus() : InvalidArgument("it has too many");
  };
  const std::string url = Cat(options_.endpoint, "/api/models/", repo_, "/revision/", commit);
  KVRELAY_RETURN_IF_ERROR(Annotate(ReadWithRetries({.url = url}, sink), "cannot list its files"));
  const Json listing = ParseJson(text).value_or(Json());
  const Json* siblings = FindMember(listing, "siblings");
  if (siblings == nullptr) {
    return Error(StatusCode::kFailedPrecondition, options_.endpoint,
                 " did not list its files; check HF_ENDPOINT, or download the file and name it");
  }
  std::vector<std::string> files;
  for (const Json& sibling : *siblings) {
    const Json* name = FindMember(sibling, "rfilename");
    if (name != nullptr && name->is_string()) files.push_back(*name);
  }
  return files;
}

std::string RemoteRepo::UrlOf(const std::string& revision, const std::string& name) const {
  std::string url = Cat(options_.endpoint, "/", repo_, "/resolve/", EscapeUrl(revision));
  for (const auto& part : std::filesystem::path(name)) url += "/" + EscapeUrl(part.string());
  return url;
}

absl::StatusOr<HttpResponse> RemoteRepo::Head(HttpClient& http, std::string url,
                                              const std::string& final_header) {
  HttpResponse previous;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    absl::StatusOr<HttpResponse> response = http.Head(url);
    if (!response.ok()) return Annotate(response.status(), Cat("cannot reach ", options_.endpoint));
    if (IsTransient(response->status)) {
      busy_response_ = *response;
      return Refusal(*response);
    }
    for (const auto& [name, value] : previous.headers) {
      if (name.starts_with("x-")) response->headers[name] = value;
    }
    if (response->redirect.empty() || response->headers.contains(final_header)) return response;
    // The link to a stored file may be signed for GET alone.
    if (response->headers.contains("x-linked-etag") &&
        OriginOf(response->redirect) != OriginOf(url)) {
      return response;
    }
    url = response->redirect;
    previous = *std::move(response);
  }
  return TooManyRedirects();
}

absl::StatusOr<HttpResponse> RemoteRepo::HeadWithRetries(const std::string& url,
                                                         const std::string& final_header) {
  if (std::exchange(gives_up_quickly_, false)) {
    HttpClient quick_client(WithShortTimeouts(options_));
    return Head(quick_client, url, final_header);
  }
  for (int num_failures = 1;; ++num_failures) {
    absl::StatusOr<HttpResponse> response = Head(http_, url, final_header);
    if (!WaitToRetry(response.status(), num_failures)) return response;
  }
}

absl::Status RemoteRepo::Refusal(const HttpResponse& response) const {
  const std::string code = response.Header("x-error-code");
  const std::string explanation = QuoteExplanation(response);
  const char* token_advice = options_.token.empty() ? "set HF_TOKEN to an access token"
                                                    : "check that HF_TOKEN has access to it";
  if (options_.is_token_withheld) {
    token_advice = "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, so that your token is sent";
  }
  if (code == "GatedRepo") {
    return Error(StatusCode::kPermissionDenied, "it is gated", explanation,
                 "; accept its terms at ", options_.endpoint, "/", repo_, " and ", token_advice);
  }
  // To hide private models, the hub answers a request for one that does not exist with this 401.
  const bool may_be_misspelt =
      explanation.empty() || response.Header("x-error-message") == "Invalid username or password.";
  if (code == "RepoNotFound" || (response.status == 404 && may_be_misspelt)) {
    return Error(StatusCode::kNotFound, "not found, as a local folder or on ", options_.endpoint,
                 explanation, "; check the spelling or, if it is private, ", token_advice);
  }
  if (response.status == 401 || response.status == 403) {
    return Error(StatusCode::kPermissionDenied, "it is no local folder, and ", options_.endpoint,
                 " refuses it with HTTP ", response.status, explanation, "; ",
                 may_be_misspelt ? "check the spelling or, if it is gated or private, " : "",
                 token_advice);
  }
  const std::optional<std::chrono::seconds> wait = AskedWait(response);
  return Error(IsTransient(response.status) ? StatusCode::kUnavailable : StatusCode::kUnknown,
               options_.endpoint, " answered HTTP ", response.status, explanation,
               wait ? Cat("; try again in ", wait->count(), " s") : "");
}

bool RemoteRepo::WaitToRetry(const absl::Status& status, int num_failures) {
  const std::optional<HttpResponse> busy = std::exchange(busy_response_, std::nullopt);
  if (!absl::IsUnavailable(status)) return false;
  if (num_failures >= (busy ? options_.max_busy_attempts : options_.max_attempts)) return false;
  Duration delay = options_.retry_delay * (1 << std::clamp(num_failures - (busy ? 0 : 1), 0, 4));
  if (busy) {
    const std::optional<std::chrono::seconds> asked = AskedWait(*busy);
    if (asked && *asked > kMaxAskedWait) return false;
    // The server has rounded the time to whole seconds, perhaps down.
    if (asked) delay = *asked + 2 * options_.retry_delay;
    LogWarning(options_.endpoint, " answered HTTP ", busy->status, QuoteExplanation(*busy),
               "; waiting ", ToSeconds(delay), " s");
  }
  std::this_thread::sleep_for(delay);
  return true;
}

}  // namespace kvrelay::hub
