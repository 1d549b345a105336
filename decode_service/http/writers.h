// How a protocol turns generated output into its reply. It implements one interface for whole
// replies and one for streams. Both run on the HTTP server's thread, and may outlive the worker.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "common/server/http_server.h"
#include "decode_service/http/lazy_text.h"
#include "decode_service/serving/generate_request.h"

namespace kvrelay::http {

class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  // Sees each update of the prompt with this index before its steps, to take the usage and the
  // like. It may move out the prompt's logprobs, or add steps. The update is never a failure.
  virtual void Note(int prompt, GenerationUpdate& update) = 0;
};

// Writes one JSON object, once every generation has ended.
class BodyWriter : public ReplyWriter {
 public:
  virtual void Add(int prompt, const ChoiceStep& step) = 0;
  // Appends the next part of the body to `json`, and returns whether more follows. Each part is
  // read before the next is asked for.
  virtual bool WritePart(LazyText& json) = 0;
};

// Takes the server-sent events of a stream.
class Events {
 public:
  virtual ~Events() = default;

  // Starts an event, whose name may be empty. The caller appends one line of data to the result.
  virtual LazyText& Start(std::string_view name) = 0;
  void Add(std::string_view name, std::string data) { Start(name).Append(std::move(data)); }
};

// Writes a stream. Each method may add any number of events, which are read before the next call.
//
// To resume a stream, another worker repeats the calls and drops the events that the client has.
// So the number of events must depend on the request and the steps alone, and ids in them must
// derive from CallPlan::origin(). A repeated step has blank logprobs, which therefore belong in the
// first event that follows the step.
class EventWriter : public ReplyWriter {
 public:
  // Comes after the first Note().
  virtual void Begin(Events& /*events*/) {}
  // Comes before the first step of each choice.
  virtual void OpenChoice(int /*prompt*/, int /*choice*/, Events& /*events*/) {}
  virtual void Write(int prompt, const ChoiceStep& step, Events& events) = 0;
  // Comes when every generation has succeeded, and a session has its turn.
  virtual void End(Events& events) = 0;
  // Ends a stream whose head has been sent. It may come at any point, even before Begin().
  virtual void Fail(const HttpFailure& failure, Events& events) = 0;
};

}  // namespace kvrelay::http
