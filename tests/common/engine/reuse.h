// Requests that start from the KV of earlier ones.
#pragma once

#include "tests/common/engine/rig.h"

namespace kvrelay::test {

inline std::vector<Token> Joined(std::vector<Token> first, const std::vector<Token>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Runs `prompt` alone, and returns how many of its tokens were cached.
inline int CountHits(Rig& rig, const std::vector<Token>& prompt, int max_tokens = 2) {
  const Answer& answer = rig.Start(prompt, max_tokens);
  rig.Drain();
  ExpectRight(answer);
  return answer.last.usage.num_cached_tokens;
}

inline std::shared_ptr<Snapshot> SnapshotAfter(Rig& rig, Request request) {
  request.keep = Keep::kSnapshot;
  Answer& answer = rig.Start(std::move(request));
  rig.Drain();
  return std::make_shared<Snapshot>(std::exchange(answer.last.kept, nullptr)->snapshot);
}

inline Request Continuing(const std::shared_ptr<Snapshot>& history, int num_kept,
                          const std::vector<Token>& prompt) {
  Request request =
      Generating(Joined({history->tokens.begin(), history->tokens.begin() + num_kept}, prompt), 3);
  request.input.history = history;
  request.input.num_history_tokens = num_kept;
  return request;
}

}  // namespace kvrelay::test
