#pragma once

#include <atomic>
#include <cstdint>
#include <ctime>
#include <memory>
#include <string>

#include "common/base/work_queue.h"
#include "common/engine/generator.h"
#include "common/server/call_gate.h"
#include "common/server/http_server.h"
#include "decode_service/serving/prompt_encoder.h"

namespace kvrelay::openai {

// What the routes work with. It must outlive the tasks of `text_work`.
struct Api {
  std::shared_ptr<const PromptEncoder> encoder;
  const Generator& generator;
  WorkQueue& text_work;
  const CallGate& gate;
  EngineLimits limits;
  int max_requests;
  std::string model;  // the name that it is served under
  std::string root;   // where it came from
  std::time_t created = std::time(nullptr);
  // Members of request bodies that no route knows, and that were ignored.
  mutable std::atomic<int64_t> num_unknown_fields = 0;
};

// The OpenAI-compatible routes, as Role::ServeHttp(). docs/openai.md describes them.
bool Serve(const Api& api, const std::shared_ptr<HttpExchange>& exchange);

}  // namespace kvrelay::openai
