// What the command prints for people.
#pragma once

#include <absl/status/status.h>

#include <string>
#include <string_view>

#include "kvrelay/v1/session.pb.h"

namespace kvrelay::command {

// Writes to standard output and flushes. Fails if it is closed or full.
absl::Status Print(std::string_view text);

// Prints the error as one line on standard error.
void PrintError(const absl::Status& status);

// Prints choices that are generated together one below the other: each starts to stream once those
// before it have finished. Not thread-safe.
class ChoicePrinter {
 public:
  // With `labelled`, each choice is preceded by its index.
  explicit ChoicePrinter(bool labelled) : labelled_(labelled) {}

  // Prints what `so_far` adds since the last call. Reasoning goes to standard error, and a choice's
  // calls follow its text, one on each line.
  absl::Status Advance(const v1::GenerateResponse& so_far);
  // Returns the newline that an unfinished choice still needs, if any.
  std::string EndLine() const { return line_is_open_ ? "\n" : ""; }

 private:
  void PrintReasoning(const v1::Choice& choice);

  bool labelled_;
  int index_ = 0;
  size_t printed_bytes_ = 0;
  size_t printed_reasoning_bytes_ = 0;
  bool reasoning_is_open_ = false;
  bool line_is_open_ = false;
};

// A table for each choice that has log-probabilities.
std::string FormatLogprobs(const v1::GenerateResponse& response);

// The output of --stats.
std::string FormatStats(const v1::GenerateResponse& response);

std::string FormatInfo(const std::string& target, const v1::GetModelInfoResponse& model,
                       const v1::GetCacheStatsResponse& cache);

// A summary in one line.
std::string FormatSessionSummary(const v1::Session& session);
std::string FormatSession(const v1::Session& session);
// `text` is the detokenized session.
std::string FormatContents(const v1::GetSessionResponse& contents, const std::string& text);
std::string FormatSessionTable(const v1::ListSessionsResponse& listed);

std::string FormatSavedFile(const std::string& path);

}  // namespace kvrelay::command
