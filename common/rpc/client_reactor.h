#pragma once

#include <grpcpp/support/client_callback.h>

namespace kvrelay {

// The base of every client reactor of ours; `Reactor` is one of gRPC's.
//
// When an answer's headers come damaged, asking whether it was "trailers only" fails a debug
// assertion, which Debian's gRPC 1.51 keeps, and that ends the process. The answer would only reach
// OnReadInitialMetadataDone(), so this never asks, and that reaction is not to be used.
template <typename Reactor>
class ClientReactor : public Reactor {
 private:
  bool InternalTrailersOnly(const grpc_call* /*call*/) const final { return false; }
  void OnReadInitialMetadataDone(bool /*ok*/) final {}
};

}  // namespace kvrelay
