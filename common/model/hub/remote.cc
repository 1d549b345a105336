#include "common/model/hub/remote.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <filesystem>
#include <thread>
#include <utility>

#include "common/base/status.h"
#include "common/model/hub/model_id.h"

namespace kvrelay::hub {
namespace {

using absl::StatusCode;

constexpr int kMaxRedirects = 10;
// How long a start waits for the hub when the cache would do.
constexpr std::chrono::milliseconds kWarmTimeout{5'000};

HubOptions Impatient(HubOptions options) {
  options.connect_timeout = std::min(options.connect_timeout, kWarmTimeout);
  options.stall_timeout = std::min(options.stall_timeout, kWarmTimeout);
  return options;
}

absl::Status TooManyRedirects() {
  return Error(StatusCode::kFailedPrecondition, "more than ", kMaxRedirects, " redirects");
}

bool IsTransient(int status) { return status == 408 || status == 429 || status >= 500; }

std::string BareEtag(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

}  // namespace

RemoteRepo::RemoteRepo(std::string repo, const HubOptions& options, bool is_warm)
    : repo_(std::move(repo)), options_(options), http_(options), is_impatient_(is_warm) {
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

absl::StatusOr<std::optional<RemoteFile>> RemoteRepo::Find(const std::string& commit,
                                                           const std::string& name) {
  RemoteFile file{.name = name, .url = UrlOf(commit, name)};
  KVRELAY_ASSIGN_OR_RETURN(const HttpResponse response, HeadWithRetries(file.url, "x-linked-size"));
  const std::string code = response.Header("x-error-code");
  if (response.status == 404 && (code.empty() || code == "EntryNotFound")) return std::nullopt;
  if (response.status >= 400) return Refusal(response);

  const auto linked_or = [&](const char* linked, const char* plain) {
    return response.Header(response.headers.contains(linked) ? linked : plain);
  };
  file.etag = BareEtag(linked_or("x-linked-etag", "etag"));
  const std::string size = linked_or("x-linked-size", "content-length");
  if (!IsPlainName(file.etag) || !absl::SimpleAtoi(size, &file.size_bytes) || file.size_bytes < 0) {
    return Error(StatusCode::kFailedPrecondition, options_.endpoint, " gave ", name,
                 " an unusable etag or size (\"", file.etag, "\", \"", size,
                 "\"); check HF_ENDPOINT");
  }
  return file;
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
      if (hop == 0 || IsTransient(response.status)) return Refusal(response);
      // The query is a signature.
      return Error(StatusCode::kFailedPrecondition, "the hub redirects to ",
                   url.substr(0, url.find('?')), ", which answered HTTP ", response.status,
                   "; check that no proxy or firewall blocks it");
    }
    url = response.redirect;
  }
  return TooManyRedirects();
}

std::string RemoteRepo::UrlOf(const std::string& revision, const std::string& name) const {
  std::string url = Cat(options_.endpoint, "/", repo_, "/resolve/", EscapeUrl(revision));
  for (const auto& part : std::filesystem::path(name)) url += "/" + EscapeUrl(part.string());
  return url;
}

absl::StatusOr<HttpResponse> RemoteRepo::Head(HttpClient& http, std::string url,
                                              const std::string& enough) {
  HttpResponse previous;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    absl::StatusOr<HttpResponse> response = http.Head(url);
    if (!response.ok()) return Annotate(response.status(), Cat("cannot reach ", options_.endpoint));
    if (IsTransient(response->status)) return Refusal(*response);
    for (const auto& [name, value] : previous.headers) {
      if (name.starts_with("x-")) response->headers[name] = value;
    }
    if (response->redirect.empty() || response->headers.contains(enough)) return response;
    url = response->redirect;
    previous = *std::move(response);
  }
  return TooManyRedirects();
}

absl::StatusOr<HttpResponse> RemoteRepo::HeadWithRetries(const std::string& url,
                                                         const std::string& enough) {
  if (std::exchange(is_impatient_, false)) {
    HttpClient impatient(Impatient(options_));
    return Head(impatient, url, enough);
  }
  for (int num_failures = 1;; ++num_failures) {
    absl::StatusOr<HttpResponse> response = Head(http_, url, enough);
    if (!WaitToRetry(response.status(), num_failures, options_)) return response;
  }
}

absl::Status RemoteRepo::Refusal(const HttpResponse& response) const {
  const std::string code = response.Header("x-error-code");
  const char* token_advice = options_.token.empty() ? "set HF_TOKEN to an access token"
                                                    : "check that HF_TOKEN has access to it";
  if (code == "GatedRepo") {
    return Error(StatusCode::kPermissionDenied, "it is gated; accept its terms at ",
                 options_.endpoint, "/", repo_, " and ", token_advice);
  }
  // To hide private models, the hub answers 401 for those that do not exist.
  if (code == "RepoNotFound" || response.status == 404) {
    return Error(StatusCode::kNotFound, "not found, as a local folder or on ", options_.endpoint,
                 "; check the spelling or, if it is private, ", token_advice);
  }
  if (response.status == 401 || response.status == 403) {
    return Error(StatusCode::kPermissionDenied, "it is no local folder, and ", options_.endpoint,
                 " refuses it (HTTP ", response.status,
                 "); check the spelling or, if it is gated or private, ", token_advice);
  }
  return Error(IsTransient(response.status) ? StatusCode::kUnavailable : StatusCode::kUnknown,
               options_.endpoint, " answered HTTP ", response.status);
}

bool WaitToRetry(const absl::Status& status, int num_failures, const HubOptions& options) {
  if (!absl::IsUnavailable(status) || num_failures >= options.max_attempts) return false;
  std::this_thread::sleep_for(options.retry_delay * (1 << std::clamp(num_failures - 1, 0, 6)));
  return true;
}

}  // namespace kvrelay::hub
