#pragma once

#include <utility>
#include <vector>

#include "common/engine/request.h"

namespace kvrelay::test {

// A request for `num_choices` continuations of `max_tokens` each. By default they are greedy.
inline Request Generating(std::vector<Token> prompt, int max_tokens, int num_choices = 1,
                          float temperature = 0) {
  return {.input = {std::move(prompt)},
          .task = GenerateTask{.sampling = {.temperature = temperature},
                               .stop = {.max_tokens = max_tokens},
                               .num_choices = num_choices}};
}

inline GenerateTask& TaskOf(Request& request) { return std::get<GenerateTask>(request.task); }

}  // namespace kvrelay::test
