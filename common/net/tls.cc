#include "common/net/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <vector>

#include "common/base/status.h"
#include "common/base/utf8.h"

namespace kvrelay {
namespace {

absl::Status Require(bool holds, const std::string& path, std::string_view expected) {
  const char* const reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  if (holds) return absl::OkStatus();
  return InvalidArgument(path, " is not ", expected, ": ", reason ? reason : "OpenSSL refuses it");
}

std::shared_ptr<BIO> Reader(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

absl::StatusOr<std::vector<std::shared_ptr<X509>>> ReadCertificates(const std::string& path,
                                                                    const std::string& text) {
  std::vector<std::shared_ptr<X509>> certificates;
  const std::shared_ptr<BIO> reader = Reader(text);
  while (X509* const next = PEM_read_bio_X509(reader.get(), nullptr, nullptr, nullptr))
    certificates.emplace_back(next, X509_free);
  const bool is_whole = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  KVRELAY_RETURN_IF_ERROR(Require(is_whole && !certificates.empty(), path, "a PEM certificate"));
  return certificates;
}

absl::Status UseIdentity(const TlsFiles& files, const TlsMaterial& material) {
  SSL_CTX* const context = material.context.get();
  KVRELAY_ASSIGN_OR_RETURN(const auto chain, ReadCertificates(files.cert, material.cert));
  KVRELAY_RETURN_IF_ERROR(Require(SSL_CTX_use_certificate(context, chain[0].get()) == 1, files.cert,
                                  "a certificate that TLS allows"));
  for (size_t i = 1; i < chain.size(); ++i) SSL_CTX_add1_chain_cert(context, chain[i].get());
  // OpenSSL would prompt on the terminal.
  const auto no_passphrase = [](char*, int, int, void*) { return 0; };
  const std::shared_ptr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(Reader(material.key).get(), nullptr, no_passphrase, nullptr),
      EVP_PKEY_free);
  return Require(key && SSL_CTX_use_PrivateKey(context, key.get()) == 1 &&
                     SSL_CTX_check_private_key(context) == 1,
                 files.key, Cat("the unencrypted PEM key of ", files.cert));
}

absl::StatusOr<std::shared_ptr<const TlsMaterial>> Load(const TlsFiles& files,
                                                        const Tls::Contents& contents) {
  if (files.cert.empty() != files.key.empty()) {
    return InvalidArgument("--tls-cert and --tls-key go together");
  }
  // A binary file, such as a certificate in DER, is refused below for not being PEM.
  const auto text = [&](int file) { return DecodeText(contents[file]).value_or(""); };
  TlsMaterial material{text(0), text(1), text(2), {SSL_CTX_new(TLS_server_method()), SSL_CTX_free}};
  SSL_CTX* const context = material.context.get();
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  // Session resumption is off, because with client certificates it would need a session id context.
  SSL_CTX_set_options(context, SSL_OP_NO_TICKET);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  if (!files.cert.empty()) KVRELAY_RETURN_IF_ERROR(UseIdentity(files, material));
  if (!files.ca.empty()) {
    KVRELAY_ASSIGN_OR_RETURN(const auto authorities, ReadCertificates(files.ca, material.ca));
    for (const std::shared_ptr<X509>& each : authorities)
      X509_STORE_add_cert(SSL_CTX_get_cert_store(context), each.get());
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  }
  return std::make_shared<const TlsMaterial>(std::move(material));
}

}  // namespace

absl::StatusOr<std::shared_ptr<Tls>> OpenTls(const TlsFiles& files) {
  return Tls::Open({files.cert, files.key, files.ca}, std::bind_front(Load, files));
}

}  // namespace kvrelay
