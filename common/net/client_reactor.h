#pragma once

#include <grpcpp/support/client_callback.h>
#include <grpcpp/version_info.h>

namespace kvrelay {

// The base class of all our client reactors. `Reactor` is one of gRPC's.
//
// It works around a crash in Debian's gRPC 1.51. When a reply's headers arrive damaged, gRPC's
// check for a "trailers only" reply fails a debug assertion and ends the process. Only
// OnReadInitialMetadataDone() needs that check, so this class skips it, and subclasses cannot use
// that reaction. The overridden method is not public API, so later releases of gRPC keep their own.
template <typename Reactor>
class ClientReactor : public Reactor {
 private:
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR < 63
  bool InternalTrailersOnly(const grpc_call* /*call*/) const final { return false; }
#endif
  void OnReadInitialMetadataDone(bool /*ok*/) final {}
};

}  // namespace kvrelay
