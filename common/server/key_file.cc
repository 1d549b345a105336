#include "common/server/key_file.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <openssl/sha.h>

#include <algorithm>
#include <vector>

#include "common/base/priority.h"
#include "common/base/status.h"
#include "common/base/utf8.h"

namespace kvrelay {
namespace {

constexpr size_t kMinKeyBytes = 16;
constexpr std::string_view kPriorityPrefix = "priority=";
// This owner has the sessions that were made without keys, so that they stay reachable once keys
// are added.
constexpr std::string_view kAnonymousOwner = "-";

std::string Sha256(std::string_view text) {
  unsigned char digest[SHA256_DIGEST_LENGTH];
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest);
  return {std::begin(digest), std::end(digest)};
}

// Sessions on disk store the result, so this function must never change.
Tenant TenantNamed(std::string_view name) {
  Tenant tenant = 0;
  for (const unsigned char byte : Sha256(Cat("tenant ", name)).substr(0, 8))
    tenant = tenant << 8 | byte;
  return tenant | Tenant{1} << 63;
}

// Parses the words of a line, without its comment. An error quotes no word, as any may be a key.
absl::StatusOr<KeyGrant> ParseLine(std::vector<std::string> words) {
  KeyGrant grant;
  if (words.size() > 1 && words.back().starts_with(kPriorityPrefix)) {
    if (!absl::SimpleAtoi(words.back().substr(kPriorityPrefix.size()), &grant.priority) ||
        grant.priority < kMinPriority || grant.priority > kMaxPriority) {
      return InvalidArgument("priority= takes a whole number from ", kMinPriority, " to ",
                             kMaxPriority);
    }
    words.pop_back();
  }
  if (words.size() > 2) {
    return InvalidArgument("expected KEY [OWNER] [priority=N], but there are ", words.size(),
                           " words; an owner is one word, and a comment starts with #");
  }
  const std::string& key = words.front();
  if (const auto odd = std::ranges::find_if_not(key, absl::ascii_isgraph); odd != key.end()) {
    return InvalidArgument("character ", odd - key.begin() + 1,
                           " of the key is not printable ASCII; it may be an invisible one, such "
                           "as a no-break space");
  }
  if (key.size() < kMinKeyBytes) {
    return InvalidArgument("the key, which comes first, has ", key.size(),
                           " characters and needs at least ", kMinKeyBytes,
                           "; make one with: openssl rand -hex 24");
  }
  grant.owner = words.back() == kAnonymousOwner ? kNoTenant : TenantNamed(words.back());
  return grant;
}

}  // namespace

std::optional<std::string> BearerKey(const std::string& authorization) {
  constexpr absl::string_view kScheme = "bearer ";
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) return std::nullopt;
  return Cat(absl::StripAsciiWhitespace(authorization.substr(kScheme.size())));
}

absl::StatusOr<std::shared_ptr<KeyFile::Keys>> KeyFile::Parse(const std::string& path,
                                                              const std::string& contents) {
  const absl::StatusOr<std::string> decoded = DecodeText(contents);
  if (!decoded.ok()) return Annotate(decoded.status(), path);
  // Files that were joined with `cat` have a byte order mark at the start of a later line.
  const std::string text =
      absl::StrReplaceAll(*decoded, {{"\r\n", "\n"}, {"\r", "\n"}, {"\xEF\xBB\xBF", ""}});
  const auto keys = std::make_shared<Keys>();
  for (int number = 0; const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::string place = Cat(path, ", line ", ++number);
    std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    words.erase(std::ranges::find_if(words, [](const std::string& word) { return word[0] == '#'; }),
                words.end());
    if (words.empty()) continue;
    const absl::StatusOr<KeyGrant> grant = ParseLine(words);
    if (!grant.ok()) return Annotate(grant.status(), place);
    if (keys->grants.try_emplace(Sha256(words.front()), *grant).first->second != *grant)
      return InvalidArgument(place, ": this key has another owner or priority already");
    if (keys->first.empty()) keys->first = words.front();
  }
  return keys;
}

absl::StatusOr<std::unique_ptr<KeyFile>> KeyFile::Open(const std::string& path) {
  if (path.empty()) return nullptr;
  auto file = std::make_unique<KeyFile>();
  KVRELAY_ASSIGN_OR_RETURN(file->keys_, Reloading<Keys>::Open({path}, [path](const auto& contents) {
                             return Parse(path, contents[0]);
                           }));
  // An empty file is refused only at start-up. On a reload it revokes every key.
  if (file->first_key().empty())
    return InvalidArgument(path, " holds no key; add a line from: openssl rand -hex 24");
  return file;
}

std::optional<KeyGrant> KeyFile::Find(std::string_view key) const {
  const std::shared_ptr<const Keys> keys = keys_->Get();
  const auto found = keys->grants.find(Sha256(key));
  return found == keys->grants.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace kvrelay
