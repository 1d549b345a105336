// Parses the command line of every kvrelay program. CLI11 does the work, and only command_line.cc
// includes its heavy header.
//
// A program with a plain list of flags calls ParseFlags(). One with subcommands or positional
// arguments declares them on a CommandLine.
#pragma once

#include <absl/status/status.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "common/base/parse_number.h"
#include "common/flags/flags.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
class Option;
}  // namespace CLI

namespace kvrelay {

// A handle to a flag or positional argument that has been declared. Its methods chain.
class DeclaredFlag {
 public:
  explicit DeclaredFlag(CLI::Option* option) : option_(option) {}

  DeclaredFlag Required() const;
  // Takes the value from the flag's EnvironmentName() if the command line has none.
  DeclaredFlag FromEnvironment() const;
  DeclaredFlag Excludes(DeclaredFlag other) const;
  DeclaredFlag Needs(DeclaredFlag other) const;
  // Takes all the words that follow, up to the next flag.
  DeclaredFlag Many() const;

 private:
  CLI::Option* option_;
};

// A handle to a program or one of its subcommands, which declares flags under one heading of its
// help. Values reach the setters as text: CLI11 would read 010 as 8, and its handling of empty and
// negative numbers varies between releases.
class FlagGroup {
 public:
  using Action = std::function<absl::Status()>;

  FlagGroup Under(const char* heading) const { return {app_, chosen_, heading}; }
  // Without an action, the subcommand only holds others.
  FlagGroup Subcommand(const char* name, const char* help, Action action = nullptr) const;
  // Gives this subcommand another name.
  FlagGroup AlsoCalled(const char* name) const;

  // Declares --NAME, which can also come from the environment.
  void Add(const Flag& flag) const;

  // In the methods below, `spelling` is "--name", "-n", "name" for a positional argument, or a
  // comma list of those. `set` runs for each occurrence, in order.
  DeclaredFlag Value(const std::string& spelling, const char* value_name, const char* help,
                     FlagSetter set) const;

  DeclaredFlag Switch(const std::string& spelling, const char* help,
                      std::function<void()> set) const;
  DeclaredFlag Switch(const std::string& spelling, const char* help, bool& target) const {
    return Switch(spelling, help, [&target] { target = true; });
  }

  template <typename Type, typename Set>
  DeclaredFlag Number(const char* spelling, const char* help, Set set) const {
    return Value(spelling, std::is_integral_v<Type> ? "N" : "X", help,
                 [set](const std::string& value) {
                   const absl::StatusOr<Type> number = ParseNumber<Type>(value);
                   if (number.ok()) set(*number);
                   return number.status();
                 });
  }

  // A number that goes to a setter of `message`, such as a protobuf field's.
  template <typename Message, typename Type>
  DeclaredFlag Field(const char* spelling, const char* help, Message& message,
                     void (Message::*set)(Type)) const {
    return Number<Type>(spelling, help, std::bind_front(set, &message));
  }

 private:
  friend class CommandLine;
  FlagGroup(CLI::App* app, Action* chosen, const char* heading = "Options")
      : app_(app), chosen_(chosen), heading_(heading) {}

  DeclaredFlag Declare(const std::string& spelling, const Flag& flag) const;

  CLI::App* app_;
  Action* chosen_;
  const char* heading_;
};

// The exit code after a mistake on the command line.
inline constexpr int kUsageExitCode = 2;

class CommandLine {
 public:
  // `name` is what the help calls the program. By default that is argv[0].
  explicit CommandLine(const std::string& description, const std::string& name = "");
  ~CommandLine();

  FlagGroup flags() { return {app_.get(), &chosen_}; }

  // Runs the setters. Returns the code to exit with if the program should not go on: after --help,
  // --version, or a mistake, which it has explained. Naming no subcommand with an action is a
  // mistake if the program has subcommands.
  //
  // If the first argument is --complete, it instead prints the words that could end the line in
  // COMP_LINE, as bash's `complete -C` expects.
  std::optional<int> Parse(int argc, char** argv);

  // Runs the action of the subcommand that Parse() found.
  absl::Status RunSubcommand() const { return chosen_(); }

 private:
  std::unique_ptr<CLI::App> app_;
  FlagGroup::Action chosen_;
};

// CommandLine::Parse() for a program that has only these flags.
std::optional<int> ParseFlags(int argc, char** argv, const std::string& description,
                              const std::vector<Flag>& flags);

}  // namespace kvrelay
