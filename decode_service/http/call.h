#pragma once

#include <memory>
#include <stop_token>

#include "decode_service/http/call_plan.h"
#include "decode_service/http/writers.h"

namespace kvrelay::http {

// How generations reach the call that answers with their output. A batch is passed both members as
// they are. A turn is passed SinkOfOnlyPrompt().
struct CallInlet {
  // Thread-safe, and it does not block. It must hear of each prompt's outcome, or of one failure.
  Inference::BatchSink sink;
  // Fires when the client leaves or the call fails.
  std::stop_token cancel;

  GenerationSink SinkOfOnlyPrompt() const { return std::bind_front(sink, 0); }
};

// Both take over the answer to a plan that has been prepared, including any failure. The first is
// for a plan that streams, and the second for one that does not.
CallInlet StartCall(CallPlan plan, std::unique_ptr<EventWriter> writer);
CallInlet StartCall(CallPlan plan, std::unique_ptr<BodyWriter> writer);

}  // namespace kvrelay::http
