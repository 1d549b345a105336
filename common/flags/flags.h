// Flags as plain data, and the common kinds of them. command_line.h parses them.
#pragma once

#include <absl/status/status.h>

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/clock.h"

namespace kvrelay {

// Takes one value of a flag. An error ends the program with a usage message.
using FlagSetter = std::function<absl::Status(const std::string& value)>;

struct Flag {
  std::string name;        // Without the leading dashes.
  std::string value_name;  // What the help calls the value. Empty for a switch.
  std::string help;
  FlagSetter set;
  bool is_required = false;
  bool is_repeatable = false;  // If so, `set` gets every value in order, and otherwise the last.
};

// The environment variable that stands in for a flag: KVRELAY_KV_DTYPE for "kv-dtype".
std::string EnvironmentName(std::string_view flag_name);

// These keep a reference to `target`. The help shows its present value as the default, if the flag
// would accept that value.
Flag IntFlag(std::string name, int& target, int min, int max, const std::string& help);
Flag TextFlag(std::string name, std::string value_name, std::string& target, std::string help);
Flag SwitchFlag(std::string name, bool& target, std::string help);
Flag SecondsFlag(std::string name, Duration& target, const std::string& help, double min = 0.1);
// The first choice is the default. `choose` gets the index of the one that was given.
Flag ChoiceFlag(
    std::string name, std::vector<std::string> choices, const std::string& help,
    std::function<void(int index)> choose = [](int) {});

// A flag whose text `parse` turns into an absl::StatusOr of the value for `target`.
template <typename T, typename Parse>
Flag ParsedFlag(std::string name, std::string value_name, T& target, Parse parse,
                std::string help) {
  return {std::move(name), std::move(value_name), std::move(help),
          [&target, parse](const std::string& value) {
            auto parsed = parse(value);
            if (parsed.ok()) target = *parsed;
            return parsed.status();
          }};
}

}  // namespace kvrelay
