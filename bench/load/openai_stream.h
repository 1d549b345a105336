// Returns the JSON body of the OpenAI request for a call.
#pragma once

#include "bench/load/target.h"

namespace kvrelay::load {

std::string OpenAiBody(const Call& call, const std::string& model);

// Returns the message in the body of an error, or the whole body if it has no known shape.
std::string OpenAiError(const std::string& body);

// Reads the server-sent events of one answer, in pieces of any size.
class OpenAiStream {
 public:
  explicit OpenAiStream(Call& call) : call_(call) {}

  void Feed(std::string_view bytes);

 private:
  void TakeEvent(std::string_view data);

  Call& call_;
  std::string line_;
};

}  // namespace kvrelay::load
