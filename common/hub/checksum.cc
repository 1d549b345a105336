#include "common/hub/checksum.h"

#include <absl/strings/escaping.h>
#include <openssl/evp.h>

#include <fstream>
#include <memory>

#include "common/base/status.h"
#include "common/hub/model_id.h"

namespace kvrelay::hub {
namespace {

// Returns the hex digest of `prefix` followed by the file's contents.
absl::StatusOr<std::string> Digest(const EVP_MD* kind, std::string_view prefix,
                                   const std::filesystem::path& path) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free);
  if (EVP_DigestInit_ex(context.get(), kind, nullptr) != 1) {
    return Unimplemented("this OpenSSL does not offer ", EVP_MD_get0_name(kind));
  }
  EVP_DigestUpdate(context.get(), prefix.data(), prefix.size());
  std::ifstream file(path, std::ios::binary);
  std::string block(1 << 20, '\0');
  while (file.read(block.data(), std::ssize(block)) || file.gcount() > 0) {
    EVP_DigestUpdate(context.get(), block.data(), file.gcount());
  }
  if (!file.eof()) return Error(absl::StatusCode::kUnknown, "cannot read ", path.string());

  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned size = 0;
  EVP_DigestFinal_ex(context.get(), digest, &size);
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest), size});
}

absl::StatusOr<std::string> GitObjectId(const EVP_MD* kind, const std::filesystem::path& path) {
  std::error_code ignored;  // Digest() reports an unreadable file.
  return Digest(kind, Cat("blob ", std::filesystem::file_size(path, ignored)) + '\0', path);
}

}  // namespace

absl::Status VerifyChecksum(const std::filesystem::path& path, std::string_view etag) {
  const bool is_sha256 = IsLowerHex(etag, 64);
  if (!is_sha256 && !IsLowerHex(etag, 40)) return absl::OkStatus();
  KVRELAY_ASSIGN_OR_RETURN(const std::string actual, is_sha256 ? Digest(EVP_sha256(), "", path)
                                                               : GitObjectId(EVP_sha1(), path));
  if (actual == etag) return absl::OkStatus();
  // In a SHA-256 repository, the Git object ids of small files have 64 digits too.
  if (is_sha256 && GitObjectId(EVP_sha256(), path).value_or("") == etag) return absl::OkStatus();
  return Error(absl::StatusCode::kDataLoss, "its checksum is ", actual, ", not ", etag);
}

}  // namespace kvrelay::hub
