#pragma once

#include <absl/status/status.h>
#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/net/convert.h"
#include "common/net/grpc_setup.h"

namespace kvrelay {

// A unary call to several workers.
struct FanOut {
  // A null channel stands for a worker that has left.
  std::vector<std::shared_ptr<grpc::Channel>> channels;
  const Credentials& credentials;
  std::string method;  // Its full name.
  Duration timeout;
  std::stop_token cancel;
};

// Makes the calls at once, and returns a `Reply` for each, which has a `status` and a `response`. A
// response that `is_enough` cancels the other calls.
template <typename Reply, typename Request, typename Response = decltype(Reply::response)>
std::vector<Reply> CallAll(const FanOut& call, const Request& request,
                           bool (*is_enough)(const Response&) = nullptr) {
  std::vector<Reply> replies(call.channels.size());
  std::deque<grpc::ClientContext> contexts(replies.size());
  std::mutex mutex;
  std::condition_variable_any replied;
  size_t num_replies = 0;
  bool has_enough = false;
  for (size_t i = 0; i < replies.size(); ++i) {
    Reply& reply = replies[i];
    const auto done = [&](const grpc::Status& status) {
      const std::lock_guard lock(mutex);
      reply.status = FromGrpc(status);
      has_enough |= status.ok() && is_enough && is_enough(reply.response);
      ++num_replies;
      replied.notify_one();
    };
    if (!call.channels[i]) {
      done({grpc::UNAVAILABLE, "it has left"});
      continue;
    }
    call.credentials.Present(contexts[i]);
    contexts[i].set_deadline(std::chrono::system_clock::now() + call.timeout);
    grpc::TemplatedGenericStub<Request, Response>(call.channels[i])
        .UnaryCall(&contexts[i], call.method, {}, &request, &reply.response, done);
  }

  const auto has_all = [&] { return num_replies == replies.size(); };
  std::unique_lock lock(mutex);
  replied.wait(lock, call.cancel, [&] { return has_enough || has_all(); });
  lock.unlock();
  // The callbacks use this function's variables, so even a cancelled call must be waited for.
  for (grpc::ClientContext& context : contexts) context.TryCancel();
  lock.lock();
  replied.wait(lock, has_all);
  return replies;
}

}  // namespace kvrelay
