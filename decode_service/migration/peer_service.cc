#include "decode_service/migration/peer_service.h"

#include "decode_service/migration/bulk_takeover.h"
#include "decode_service/migration/session_messages.h"
#include "decode_service/migration/takeover.h"
#include "kvrelay/v1/peer.grpc.pb.h"

namespace kvrelay {
namespace {

using Context = grpc::CallbackServerContext;

class PeerService final : public v1::PeerService::CallbackService {
 public:
  PeerService(Sessions& sessions, SessionFleet& fleet, const RoleContext& context)
      : sessions_(sessions),
        fleet_(fleet),
        gate_(context.gate),
        stall_timeout_(context.options.stall_timeout) {}

 private:
  grpc::ServerUnaryReactor* LocateSession(Context* context, const v1::LocateSessionRequest* request,
                                          v1::LocateSessionResponse* response) override {
    return IfAdmitted(gate_, CallGate::kPeer, *context, [&](const Caller&) {
      *response = fleet_.migrator().Locate(FromProto(request->key()));
      return ReplyNow(*context, absl::OkStatus());
    });
  }

  GivingReactor* TakeSession(Context* context) override {
    return GivingCall::Start(gate_, CallGate::kPeer, *context, threads_, [this](GivingCall& call) {
      return GiveSession(sessions_, call, stall_timeout_);
    });
  }

  grpc::ServerUnaryReactor* AdoptSession(Context* context, const v1::AdoptSessionRequest* request,
                                         v1::AdoptSessionResponse*) override {
    return ReplyAfter(gate_, CallGate::kWorker, *context, threads_,
                      [this, request](const Caller&, const std::stop_token& cancel) {
                        return fleet_.migrator().Adopt(FromProto(request->key()), cancel);
                      });
  }

  grpc::ServerUnaryReactor* StoreSessions(Context* context, const v1::StoreSessionsRequest* request,
                                          v1::StoreSessionsResponse* response) override {
    return ReplyAfter(gate_, CallGate::kWorker, *context, threads_,
                      [this, request, response](const Caller&, const std::stop_token& cancel) {
                        return kvrelay::StoreSessions(sessions_, *request, *response,
                                                      stall_timeout_, cancel);
                      });
  }

  grpc::ServerUnaryReactor* ActivateSessions(Context* context,
                                             const v1::ActivateSessionsRequest* request,
                                             v1::ActivateSessionsResponse* response) override {
    return ReplyAfter(gate_, CallGate::kPeer, *context, threads_,
                      [this, request, response](auto&&...) {
                        kvrelay::ActivateSessions(sessions_.table(), *request, *response);
                        fleet_.migrator().CountBulkTakeovers(response->active_size());
                        return absl::OkStatus();
                      });
  }

  grpc::ServerUnaryReactor* GetDrainState(Context* context, const v1::GetDrainStateRequest*,
                                          v1::GetDrainStateResponse* response) override {
    return IfAdmitted(gate_, CallGate::kPeer, *context, [&](const Caller&) {
      response->set_draining(gate_.is_closed());
      response->set_vacated(fleet_.has_drained());
      return ReplyNow(*context, absl::OkStatus());
    });
  }

  grpc::ServerUnaryReactor* AnnounceExit(Context* context, const v1::AnnounceExitRequest*,
                                         v1::AnnounceExitResponse*) override {
    return ReplyAfter(gate_, CallGate::kWorker, *context, threads_,
                      [this](const Caller&, const std::stop_token& cancel) {
                        fleet_.peers().NoteDrained(cancel);
                        return absl::OkStatus();
                      });
  }

  grpc::ServerUnaryReactor* ListOwnSessions(Context* context,
                                            const v1::ListOwnSessionsRequest* request,
                                            v1::ListOwnSessionsResponse* response) override {
    return ReplyAfter(gate_, CallGate::kPeer, *context, threads_,
                      [this, request, response](auto&&...) {
                        *response = fleet_.lister().ListOwn(*request);
                        return absl::OkStatus();
                      });
  }

  Sessions& sessions_;
  SessionFleet& fleet_;
  const CallGate& gate_;
  const Duration stall_timeout_;
  // The peers have threads of their own, so that clients cannot keep them out. This member is last,
  // since its tasks use all of the above.
  WorkQueue threads_{/*max_threads=*/256, /*max_waiting=*/0};
};

}  // namespace

std::unique_ptr<grpc::Service> CreatePeerService(Sessions& sessions, SessionFleet& fleet,
                                                 const RoleContext& context) {
  return std::make_unique<PeerService>(sessions, fleet, context);
}

}  // namespace kvrelay
