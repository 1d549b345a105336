#include "decode_service/migration/loading_peer.h"

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "common/server/server_call.h"
#include "decode_service/migration/peer_service.h"
#include "decode_service/migration/session_messages.h"
#include "decode_service/sessions/state_folder.h"
#include "kvrelay/v1/peer.grpc.pb.h"

namespace kvrelay {
namespace {

using Context = grpc::CallbackServerContext;

class LoadingPeer final : public StandIn, private v1::PeerService::CallbackService {
 public:
  LoadingPeer(const SessionOptions& options, const CallGate& gate) : gate_(gate) {
    for (const RecordLabel& label : ListPossibleSessions(options)) {
      keys_.insert(label.key);
      if (label.key.kind() == SessionKind::kUser) tenants_.insert(label.key.tenant);
      if (!label.name.empty()) names_.emplace(label.key.tenant, label.name);
    }
  }

  std::vector<NamedService> services() override { return {{*this, kPeerServiceName}}; }

 private:
  // An empty response says that there is no such session here.
  grpc::ServerUnaryReactor* Reply(Context* context, bool needs_model) const {
    return IfAdmitted(gate_, CallGate::kPeer, *context, [&](const Caller&) {
      return ReplyNow(*context, needs_model
                                    ? absl::UnavailableError("it is still loading its model")
                                    : absl::OkStatus());
    });
  }

  grpc::ServerUnaryReactor* LocateSession(Context* context, const v1::LocateSessionRequest* request,
                                          v1::LocateSessionResponse*) override {
    return Reply(context, keys_.contains(FromProto(request->key())));
  }

  grpc::ServerUnaryReactor* ListOwnSessions(Context* context,
                                            const v1::ListOwnSessionsRequest* request,
                                            v1::ListOwnSessionsResponse*) override {
    const bool lists_all = request->name().empty() && request->creation_key().empty();
    return Reply(context, lists_all ? tenants_.contains(request->tenant())
                                    : names_.contains({request->tenant(), request->name()}));
  }

  // A peer that drains asks this before it offers any session.
  grpc::ServerUnaryReactor* GetDrainState(Context* context, const v1::GetDrainStateRequest*,
                                          v1::GetDrainStateResponse*) override {
    return Reply(context, /*needs_model=*/true);
  }

  const CallGate& gate_;
  std::set<SessionKey> keys_;
  std::set<Tenant> tenants_;
  std::set<std::pair<Tenant, std::string>> names_;
};

}  // namespace

std::unique_ptr<StandIn> CreateLoadingPeer(const SessionOptions& options, const CallGate& gate) {
  return std::make_unique<LoadingPeer>(options, gate);
}

}  // namespace kvrelay
