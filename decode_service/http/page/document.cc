#include "decode_service/http/page/document.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_replace.h>
#include <openssl/sha.h>

#include <string>
#include <string_view>

#include "common/base/status.h"
#include "page_files.h"

namespace kvrelay::http::page {
namespace {

// The way in which a Content-Security-Policy allows one inline element.
std::string HashSource(std::string_view text) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return Cat("'sha256-", absl::Base64Escape(digest), "'");
}

}  // namespace

HttpResponse Document() {
  // The browser runs no other script, calls no other server, and parses no string as HTML. No other
  // site may frame the page, which could trick a visitor into typing a key.
  const std::string policy = Cat(
      "default-src 'none'; script-src ", HashSource(kScript), "; style-src ", HashSource(kStyle),
      "; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
      "frame-ancestors 'none'; require-trusted-types-for 'script'");
  return {.body = absl::StrReplaceAll(kHtml, {{"{style}", kStyle}, {"{script}", kScript}}),
          .content_type = "text/html; charset=utf-8",
          .headers = {{"Content-Security-Policy", policy}, {"Cache-Control", "no-cache"}}};
}

}  // namespace kvrelay::http::page
