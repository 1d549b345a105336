#include "common/flags/flags.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <algorithm>

#include "common/base/status.h"

namespace kvrelay {

std::string EnvironmentName(std::string_view flag_name) {
  return "KVRELAY_" + absl::AsciiStrToUpper(absl::StrReplaceAll(Cat(flag_name), {{"-", "_"}}));
}

Flag IntFlag(std::string name, int& target, int min, int max, const std::string& help) {
  const auto parse = [min, max](const std::string& text) -> absl::StatusOr<int> {
    int value = 0;
    if (absl::SimpleAtoi(text, &value) && value >= min && value <= max) return value;
    return InvalidArgument("\"", text, "\" is not a whole number from ", min, " to ", max);
  };
  return ParsedFlag(std::move(name), "N", target, parse,
                    target < min ? help : Cat(help, " (default ", target, ")"));
}

Flag TextFlag(std::string name, std::string value_name, std::string& target, std::string help) {
  const auto as_is = [](const std::string& text) { return absl::StatusOr<std::string>(text); };
  return ParsedFlag(std::move(name), std::move(value_name), target, as_is, std::move(help));
}

Flag SwitchFlag(std::string name, bool& target, std::string help) {
  return {std::move(name), "", std::move(help), [&target](const std::string&) {
            target = true;
            return absl::OkStatus();
          }};
}

Flag SecondsFlag(std::string name, Duration& target, const std::string& help, double min) {
  const auto parse = [min](const std::string& text) -> absl::StatusOr<Duration> {
    double value = 0;
    if (absl::SimpleAtod(text, &value) && value >= min && value <= 86400) return FromSeconds(value);
    return InvalidArgument("\"", text, "\" is not a number of seconds from ", min, " to 86400");
  };
  return ParsedFlag(
      std::move(name), "SECONDS", target, parse,
      target == Duration::max() ? help : Cat(help, " (default ", ToSeconds(target), ")"));
}

Flag ChoiceFlag(std::string name, std::vector<std::string> choices, const std::string& help,
                std::function<void(int index)> choose) {
  return {std::move(name), absl::StrJoin(choices, "|"), Cat(help, " (default ", choices[0], ")"),
          [choices, choose = std::move(choose)](const std::string& text) {
            const auto choice = std::ranges::find(choices, text);
            if (choice == choices.end()) {
              return InvalidArgument("\"", text, "\" is not one of ", absl::StrJoin(choices, ", "));
            }
            choose(choice - choices.begin());
            return absl::OkStatus();
          }};
}

}  // namespace kvrelay
