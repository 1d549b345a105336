#pragma once

#include <memory>
#include <optional>
#include <string>

namespace kvrelay::command {

// Reads what a user types at a terminal, with libedit's editing keys and a history. The history is
// kept in memory only, as messages may be private.
class LineEditor {
 public:
  LineEditor();
  ~LineEditor();

  // Returns the text up to Enter, in which a pasted block keeps its line breaks. It is empty after
  // Ctrl-C, and absent at the end of the input.
  std::optional<std::string> Read(std::string prompt);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kvrelay::command
