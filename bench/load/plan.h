// What a run is to send.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kvrelay::load {

// Made-up words, about one token each. Passages with the same id begin with the same words.
struct Passage {
  uint64_t id = 0;
  int num_words = 0;
};

struct Message {
  std::string role;
  std::string content;
};

struct PlannedRequest {
  std::string name;  // The id that the user's file gives it, if any.
  // Seconds after the run's start or, for a later turn, after the end of the turn before.
  double at_s = 0;
  bool follows = false;  // Whether it is the next turn of the request before it.
  // Passages become words only when the request is sent. They go before the text or the first
  // message.
  std::vector<Passage> passages;
  std::string text;
  std::vector<Message> messages;
  int max_tokens = 0;
  int num_choices = 1;
};

struct Plan {
  std::vector<PlannedRequest> requests;
  int concurrency = 0;  // The number of conversations in a closed loop, or 0 for an open loop.
  double rate = 0;      // Requests a second, in an open loop.
  bool ignores_eos = true;
  uint64_t seed = 0;  // Seeds the made-up words and the sampling.
  float temperature = 0;
};

}  // namespace kvrelay::load
