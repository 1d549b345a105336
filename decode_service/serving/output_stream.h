#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/engine/engine.h"
#include "common/text/tokenizer.h"
#include "decode_service/serving/choice_writer.h"
#include "decode_service/serving/generation.h"
#include "decode_service/serving/reply_splitter.h"

namespace kvrelay {

// The output of one generation. It gives each of the engine's tokens its text, splits
// that into the parts of an answer, tells the engine
// where a stop string ends a choice, and drops the tokens that the engine had sampled beyond that.
// Not thread-safe.
class OutputStream {
 public:
  // `engine` and `tokenizer` must outlive the stream.
  OutputStream(Engine& engine, const Tokenizer& tokenizer, const Generation& generation,
               GenerationSink sink);
  OutputStream(const OutputStream&) = delete;
  OutputStream& operator=(const OutputStream&) = delete;

  // Brings each choice to where the caller's earlier stream broke off. Fails if this generation
  // would have ended before that.
  absl::Status Resume(std::span<const ResumedChoice> resumed);

  // Passes the update on to the sink, which is destroyed after the last one.
  void Add(RequestUpdate update);

 private:
  struct Choice {
    ChoiceWriter writer;
    std::optional<ReplySplitter> splitter;
    bool has_ended = false;
  };

  ChoiceStep StepOf(int choice, Token token);
  ChoiceStep Write(RequestHandle handle, OutputToken& token);

  Engine& engine_;
  const std::string request_id_;
  const uint64_t seed_;
  const bool keeps_kv_;
  const bool reports_resumed_;
  const std::shared_ptr<const ReplySyntax> syntax_;
  GenerationSink sink_;
  StopRules stop_;
  bool needs_confirmation_ = false;
  std::vector<Choice> choices_;
  bool has_written_all_ = false;  // Whether Write() has ended the last open choice.
  std::vector<ChoiceStep> resumed_steps_;
  // The engine's own counts may include tokens that a stop string takes back. These never do.
  int num_tokens_ = 0;
  int num_accepted_drafts_ = 0;
};

}  // namespace kvrelay
