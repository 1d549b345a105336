#pragma once

#include <grpcpp/support/client_callback.h>
#include <grpcpp/version_info.h>

namespace kvrelay {

// The base of every client reactor of ours; `Reactor` is one of gRPC's.
//
// When an answer's headers come damaged, asking whether it was "trailers only" fails a debug
// assertion, which Debian's gRPC 1.51 keeps, and that ends the process. The answer would only reach
// OnReadInitialMetadataDone(), so this never asks, and that reaction is not to be used.
// The method that asks is not public API, so it is left alone in current releases of gRPC.
template <typename Reactor>
class ClientReactor : public Reactor {
 private:
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR < 63
  bool InternalTrailersOnly(const grpc_call* /*call*/) const final { return false; }
#endif
  void OnReadInitialMetadataDone(bool /*ok*/) final {}
};

}  // namespace kvrelay
