#include "common/server/url.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <charconv>
#include <vector>

#include "common/base/status.h"

namespace kvrelay {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr std::string_view kAfterScheme = "://";

bool IsUnreserved(char letter) {
  return absl::ascii_isalnum(letter) || std::string_view("-._~").find(letter) != kNone;
}

// Decodes the escapes of the bytes for which `is_wanted` holds.
std::string Decode(std::string_view text, bool (*is_wanted)(char)) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = 0;
    const bool is_escape =
        text[i] == '%' && i + 2 < text.size() &&
        std::from_chars(&text[i + 1], &text[i] + 3, byte, 16).ptr == &text[i] + 3;
    if (is_escape && is_wanted(static_cast<char>(byte))) {
      decoded += static_cast<char>(byte);
      i += 2;
    } else {
      decoded += text[i];
    }
  }
  return decoded;
}

// `path` is empty or starts with a slash.
std::string NormalPath(std::string_view path) {
  const std::string decoded = Decode(path.substr(path.empty() ? 0 : 1), IsUnreserved);
  std::vector<absl::string_view> segments;
  for (const absl::string_view segment : absl::StrSplit(decoded, '/')) {
    if (segment == "..") {
      if (!segments.empty()) segments.pop_back();
    } else if (segment != ".") {
      segments.push_back(segment);
    }
  }
  while (!segments.empty() && segments.back().empty()) segments.pop_back();
  return "/" + absl::StrJoin(segments, "/");
}

}  // namespace

absl::StatusOr<RequestTarget> ParseRequestTarget(std::string_view target) {
  target = target.substr(0, target.find('#'));
  const size_t mark = target.find('?');
  const std::string query(mark == kNone ? "" : target.substr(mark + 1));
  target = target.substr(0, mark);
  if (target == "*") return RequestTarget{.path = "*"};
  if (target.starts_with('/')) return RequestTarget{.path = NormalPath(target), .query = query};

  const size_t scheme_size = target.find(kAfterScheme);
  const std::string scheme = absl::AsciiStrToLower(Cat(target.substr(0, scheme_size)));
  if (scheme_size != kNone && (scheme == "http" || scheme == "https")) {
    const std::string_view rest = target.substr(scheme_size + kAfterScheme.size());
    const std::string_view authority = rest.substr(0, rest.find('/'));
    if (HostOf(authority))
      return RequestTarget{std::string(authority), NormalPath(rest.substr(authority.size())),
                           query};
  }
  return InvalidArgument("the request's target must be /PATH or http://HOST[:PORT]/PATH");
}

std::vector<std::pair<std::string, std::string>> ParseQuery(std::string_view query) {
  std::string spaced(query);
  std::ranges::replace(spaced, '+', ' ');
  std::vector<std::pair<std::string, std::string>> parameters;
  for (const absl::string_view item : absl::StrSplit(spaced, '&', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(item, absl::MaxSplits('=', 1));
    parameters.emplace_back(PercentDecode(parts.first), PercentDecode(parts.second));
  }
  return parameters;
}

std::string PercentDecode(std::string_view text) {
  return Decode(text, [](char) { return true; });
}

std::optional<std::string> HostOf(std::string_view authority) {
  std::string_view host = authority;
  if (const size_t colon = host.rfind(':'); colon != kNone && !host.ends_with(']')) {
    if (!std::ranges::all_of(host.substr(colon + 1), absl::ascii_isdigit)) return std::nullopt;
    host = host.substr(0, colon);
  }
  const bool has_brackets = host.starts_with('[') && host.ends_with(']');
  if (has_brackets) host = host.substr(1, host.size() - 2);
  if (host.ends_with('.')) host.remove_suffix(1);
  const auto is_valid = [&](char letter) {
    return IsUnreserved(letter) || (has_brackets && (letter == ':' || letter == '%'));
  };
  if (host.empty() || !std::ranges::all_of(host, is_valid)) return std::nullopt;
  return absl::AsciiStrToLower(Cat(host));
}

std::optional<std::string> NormalOrigin(std::string_view text) {
  if (text.ends_with('/')) text.remove_suffix(1);
  std::string origin = absl::AsciiStrToLower(Cat(text));
  const size_t scheme_size = origin.find(kAfterScheme);
  if (scheme_size == 0 || scheme_size == kNone ||
      !HostOf(origin.substr(scheme_size + kAfterScheme.size())))
    return std::nullopt;
  if ((origin.starts_with("http:") && origin.ends_with(":80")) ||
      (origin.starts_with("https:") && origin.ends_with(":443")))
    origin.erase(origin.rfind(':'));
  return origin;
}

}  // namespace kvrelay
