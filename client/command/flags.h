// Declaring and parsing flags. CLI11 does the work, and only flags.cc includes it.
#pragma once

#include <absl/status/status.h>

#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "client/command/input.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
class Option;
}  // namespace CLI

namespace kvrelay::command {

using Action = std::function<absl::Status()>;
using Parser = std::function<absl::Status(const std::string&)>;

// A flag or a positional argument that has been declared. Its methods chain.
class Flag {
 public:
  explicit Flag(CLI::Option* option) : option_(option) {}

  Flag Required() const;
  Flag Env(const std::string& variable) const;
  Flag Excludes(Flag other) const;
  Flag Needs(Flag other) const;
  // Makes a positional argument take all the words that are left.
  Flag Many() const;

 private:
  CLI::Option* option_;
};

// Adds flags under one heading of a command's help. Values are parsed by us, not by CLI11, which
// reads 010 as 8 and whose handling of empty and negative values varies between releases.
class Flags {
 public:
  // Declares the program's flags with `declare`, parses them and runs the subcommand that they
  // choose. Returns the exit status.
  static int Run(int argc, char** argv, const char* description,
                 const std::function<void(const Flags&)>& declare);

  Flags Under(const char* heading) const { return {app_, chosen_, heading}; }
  Flags Subcommand(const char* name, const char* help, Action action) const;
  // A subcommand that only holds others.
  Flags Family(const char* name, const char* help) const;

  // `parse` runs for each occurrence, in order. A name without dashes is a positional argument.
  Flag Value(const std::string& name, const char* type, const char* help, Parser parse) const;

  Flag Switch(const char* name, const char* help, std::function<void()> set) const;
  Flag Switch(const char* name, const char* help, bool& target) const {
    return Switch(name, help, [&target] { target = true; });
  }

  template <typename Type, typename Set>
  Flag Number(const char* name, const char* help, Set set) const {
    return Value(name, std::is_integral_v<Type> ? "N" : "X", help, [set](const std::string& value) {
      const absl::StatusOr<Type> number = ParseNumber<Type>(value);
      if (number.ok()) set(*number);
      return number.status();
    });
  }

  template <typename Message, typename Type>
  Flag Field(const char* name, const char* help, Message& message,
             void (Message::*set)(Type)) const {
    return Number<Type>(name, help, std::bind_front(set, &message));
  }

 private:
  Flags(CLI::App* app, Action* chosen, const char* heading = "Options")
      : app_(app), chosen_(chosen), heading_(heading) {}

  CLI::App* app_;
  Action* chosen_;
  const char* heading_;
};

template <typename String>
Parser Store(String& target) {
  return [&target](const std::string& value) {
    target = value;
    return absl::OkStatus();
  };
}

template <typename String>
Parser StoreText(String& target) {
  return [&target](const std::string& value) {
    target = value;
    return CheckUtf8(value);
  };
}

inline Parser Append(std::vector<std::string>& target) {
  return [&target](const std::string& value) { return Store(target.emplace_back())(value); };
}

}  // namespace kvrelay::command
