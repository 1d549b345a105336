// A Call in the words of the OpenAI API.
#pragma once

#include "bench/load/target.h"

namespace kvrelay::load {

std::string OpenAiBody(const Call& call, const std::string& model);

// The message of an error's body, whatever its shape.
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
