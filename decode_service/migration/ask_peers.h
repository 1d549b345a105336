// What the parts of the fleet share: the messages of PeerService, and blocking calls of it.
#pragma once

#include <absl/strings/str_join.h>
#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <stop_token>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "common/net/convert.h"
#include "common/net/peer_set.h"
#include "decode_service/sessions/session.h"
#include "kvrelay/v1/peer.pb.h"

namespace kvrelay {

inline std::string PeerMethod(std::string_view name) {
  return Cat("/kvrelay.v1.PeerService/", name);
}

inline v1::SessionKey ToProto(const SessionKey& key) {
  v1::SessionKey proto;
  proto.set_id(key.id);
  proto.set_tenant(key.tenant);
  return proto;
}

inline SessionKey FromProto(const v1::SessionKey& proto) { return {proto.id(), proto.tenant()}; }

inline v1::LocateSessionResponse WhereaboutsOf(const Session& session) {
  v1::LocateSessionResponse whereabouts;
  whereabouts.set_standing(static_cast<v1::Standing>(session.standing));
  whereabouts.set_epoch(session.epoch);
  whereabouts.set_ticket(session.ticket);
  whereabouts.set_problem_code(static_cast<int>(session.problem.code()));
  whereabouts.set_problem(MessageOf(session.problem));
  return whereabouts;
}

// `problems` are those of the peers that did not answer.
inline absl::Status OwnerUnreachable(const std::string& session,
                                     const std::vector<std::string>& problems) {
  return Error(absl::StatusCode::kUnavailable, "the owner of session ", session,
               " cannot be reached, if it has one: ", absl::StrJoin(problems, "; "));
}

template <typename Response>
struct Answer {
  std::string address;
  absl::Status status;
  Response response;

  std::string Problem() const {
    return Cat("decode worker ", address, ": ",
               absl::IsUnimplemented(status) ? "it has no --peers" : MessageOf(status));
  }
};

struct Question {
  std::string_view method;
  Duration timeout;
  std::stop_token cancel;
};

// Calls each of `addresses` at once. A response that `settles` the question cancels the others.
template <typename Response, typename Request>
std::vector<Answer<Response>> Ask(PeerSet& peers, const std::vector<std::string>& addresses,
                                  const Question& question, const Request& request,
                                  bool (*settles)(const Response&) = nullptr) {
  std::vector<Answer<Response>> answers(addresses.size());
  std::deque<grpc::ClientContext> contexts(addresses.size());
  const std::string method = PeerMethod(question.method);
  std::mutex mutex;
  std::condition_variable_any answered;
  size_t num_answered = 0;
  bool is_settled = false;
  for (size_t i = 0; i < addresses.size(); ++i) {
    Answer<Response>& answer = answers[i] = {addresses[i]};
    const auto done = [&](const grpc::Status& status) {
      const std::lock_guard lock(mutex);
      answer.status = FromGrpc(status);
      is_settled |= status.ok() && settles && settles(answer.response);
      ++num_answered;
      answered.notify_one();
    };
    std::shared_ptr<grpc::Channel> channel = peers.ChannelTo(answer.address);
    if (!channel) {
      done({grpc::UNAVAILABLE, "it has left"});
      continue;
    }
    peers.credentials().Present(contexts[i]);
    contexts[i].set_deadline(std::chrono::system_clock::now() + question.timeout);
    grpc::TemplatedGenericStub<Request, Response>(std::move(channel))
        .UnaryCall(&contexts[i], method, {}, &request, &answer.response, done);
  }

  const auto have_all = [&] { return num_answered == answers.size(); };
  std::unique_lock lock(mutex);
  answered.wait(lock, question.cancel, [&] { return is_settled || have_all(); });
  lock.unlock();
  for (grpc::ClientContext& context : contexts) context.TryCancel();
  lock.lock();
  answered.wait(lock, have_all);
  return answers;
}

}  // namespace kvrelay
