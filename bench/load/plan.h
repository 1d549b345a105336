// What a run is to send.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kvrelay::load {

// Made-up words, about a token each. Passages with one id begin alike.
struct Passage {
  uint64_t id = 0;
  int num_words = 0;
};

struct Message {
  std::string role;
  std::string content;
};

struct PlannedRequest {
  std::string name;  // the user's, if any
  double at_s = 0;   // from the run's start, or for a later turn, from the end of the one before
  bool follows = false;  // it is a later turn of the request before it
  // Passages are spelled out only when they are sent, before the text or the first message.
  std::vector<Passage> passages;
  std::string text;
  std::vector<Message> messages;
  int max_tokens = 0;
  int num_choices = 1;
};

struct Plan {
  std::vector<PlannedRequest> requests;
  int concurrency = 0;  // of conversations, in a closed loop; 0 for an open one
  double rate = 0;      // requests a second, in an open loop
  bool ignores_eos = true;
  uint64_t seed = 0;  // of the words and of sampling
  float temperature = 0;
};

}  // namespace kvrelay::load
