// Command-line flags that can also come from the environment. A thin front for CLI11, whose header
// is heavy.
#pragma once

#include <absl/status/status.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/base/clock.h"

namespace kvrelay {

struct Flag {
  std::string name;        // without dashes; "kv-dtype" is also read from KVRELAY_KV_DTYPE
  std::string value_name;  // empty for a switch
  std::string help;
  std::function<absl::Status(const std::string& value)> set;
  bool is_required = false;
  bool is_repeatable = false;  // if so `set` gets every value, and otherwise only the last
};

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

// A flag whose value `parse` turns into an absl::StatusOr.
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

// Returns the code to exit with if the program should not go on: after --help, --version or a
// mistake, which it has explained.
std::optional<int> ParseFlags(int argc, char** argv, const std::string& description,
                              const std::vector<Flag>& flags);

}  // namespace kvrelay
