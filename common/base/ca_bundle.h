// Where this machine keeps the certificate authorities that it trusts.
#pragma once

#include <unistd.h>

#include <string>

namespace kvrelay {

// The path of the system's PEM bundle, or "" if it is in none of the usual places. libcurl knows
// only the path on the distribution that built it, and the portable packages run on others.
inline const std::string& SystemCaBundle() {
  static const std::string bundle = [] {
    for (const char* path : {
             "/etc/ssl/certs/ca-certificates.crt",                 // Debian, Ubuntu, Arch
             "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // Fedora, RHEL
             "/etc/pki/tls/certs/ca-bundle.crt",                   // RHEL and its relatives
             "/etc/ssl/ca-bundle.pem",                             // SUSE
             "/etc/ssl/cert.pem",                                  // OpenSSL's own default name
         }) {
      if (access(path, R_OK) == 0) return path;
    }
    return "";
  }();
  return bundle;
}

}  // namespace kvrelay
