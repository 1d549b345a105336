// Between the messages of Generate and the engine's types.
#pragma once

#include <map>
#include <string>

#include "common/engine/generator.h"
#include "common/engine/request.h"
#include "common/server/call_gate.h"
#include "kvrelay/v1/inference.pb.h"

namespace kvrelay {

// 53 bits, so that it survives JSON readers that hold numbers as doubles.
uint64_t RandomSeed();

// All but the prompt. What is absent gets its default, or is made up: the id and the seed. Only a
// request that samples nothing may leave out the model's `defaults`.
GenerationRequest FromProto(const v1::GenerateRequest& proto, const Caller& caller,
                            const GenerationDefaults& defaults = {});

Window FromProto(const v1::Window& proto);

v1::Usage ToProto(const Usage& usage);
v1::Timing ToProto(const Timing& timing);

// Adds the step to its choice. `choices` stays ordered by index.
void AppendStep(const ChoiceStep& step, google::protobuf::RepeatedPtrField<v1::Choice>& choices);

// Gathers steps for a response that may be large. It keeps logprobs in their wire format, as they
// take six times the memory as messages.
class EncodedChoices {
 public:
  void Add(const ChoiceStep& step);

  // Writes the `choices` of a response, ordered by index. They go into its unknown fields, so they
  // are sent like any field but cannot be read from `response` itself.
  template <typename Response>
  void MoveTo(Response& response) {
    MoveTo(response, Response::kChoicesFieldNumber);
  }

 private:
  struct Choice {
    v1::Choice head;       // All but the logprobs.
    std::string logprobs;  // A serialised v1::Choice that has only those.
  };

  void MoveTo(google::protobuf::Message& response, int field_number);

  std::map<int, Choice> choices_;
};

}  // namespace kvrelay
