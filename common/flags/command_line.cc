#include "common/flags/command_line.h"

#include <CLI/CLI.hpp>
#include <iostream>
#include <span>

#include "common/base/status.h"
#include "common/base/version.h"

namespace kvrelay {

DeclaredFlag DeclaredFlag::Required() const { return DeclaredFlag(option_->required()); }

DeclaredFlag DeclaredFlag::FromEnvironment() const {
  return DeclaredFlag(option_->envname(EnvironmentName(option_->get_lnames().front())));
}

DeclaredFlag DeclaredFlag::Excludes(DeclaredFlag other) const {
  return DeclaredFlag(option_->excludes(other.option_));
}

DeclaredFlag DeclaredFlag::Needs(DeclaredFlag other) const {
  return DeclaredFlag(option_->needs(other.option_));
}

DeclaredFlag DeclaredFlag::Many() const { return DeclaredFlag(option_->allow_extra_args()); }

FlagGroup FlagGroup::Subcommand(const char* name, const char* help, Action action) const {
  CLI::App* const subcommand = app_->require_subcommand(0, 1)->add_subcommand(name, help);
  if (action)
    subcommand->callback([chosen = chosen_, action = std::move(action)] { *chosen = action; });
  return {subcommand, chosen_};
}

void FlagGroup::Add(const Flag& flag) const {
  const std::string spelling = "--" + flag.name;
  const DeclaredFlag declared =
      flag.value_name.empty()
          ? Switch(spelling, flag.help.c_str(), [set = flag.set] { set("").IgnoreError(); })
          : Declare(spelling, flag);
  declared.FromEnvironment();
  if (flag.is_required) declared.Required();
  if (flag.is_repeatable) declared.Many();
}

DeclaredFlag FlagGroup::Value(const std::string& spelling, const char* value_name, const char* help,
                              FlagSetter set) const {
  return Declare(
      spelling,
      {.value_name = value_name, .help = help, .set = std::move(set), .is_repeatable = true});
}

DeclaredFlag FlagGroup::Switch(const std::string& spelling, const char* help,
                               std::function<void()> set) const {
  return DeclaredFlag(app_->add_flag_callback(spelling, std::move(set), help)->group(heading_));
}

// The setter runs in the option's callback, not as a validator: some releases of CLI11 silently
// drop a value from the environment that a validator refuses.
DeclaredFlag FlagGroup::Declare(const std::string& spelling, const Flag& flag) const {
  const auto option = std::make_shared<CLI::Option*>();
  const CLI::callback_t set_values = [app = app_, option, flag](const CLI::results_t& /*reduced*/) {
    // CLI11 also reads the environment for subcommands that were not chosen.
    if (!app->parsed()) return true;
    const std::span<const std::string> values = (*option)->results();
    for (const std::string& value : flag.is_repeatable ? values : values.last(1)) {
      if (const absl::Status status = flag.set(value); !status.ok())
        throw CLI::ValidationError((*option)->get_name(), MessageOf(status));
    }
    return true;
  };
  *option = app_->add_option(spelling, set_values, flag.help);
  return DeclaredFlag((*option)->type_name(flag.value_name)->group(heading_)->take_all());
}

CommandLine::CommandLine(const std::string& description, const std::string& name)
    : app_(std::make_unique<CLI::App>(description, name)) {
  app_->set_version_flag("--version", Cat("kvrelay ", Version()));
  app_->get_formatter()->column_width(34);
}

CommandLine::~CommandLine() = default;

std::optional<int> CommandLine::Parse(int argc, char** argv) {
  try {
    app_->parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app_->exit(error) == 0 ? 0 : kUsageExitCode;
  }
  const bool has_subcommands = app_->get_require_subcommand_max() > 0;
  if (chosen_ || !has_subcommands) return std::nullopt;
  std::cerr << app_->help();
  return kUsageExitCode;
}

std::optional<int> ParseFlags(int argc, char** argv, const std::string& description,
                              const std::vector<Flag>& flags) {
  CommandLine command_line(description);
  for (const Flag& flag : flags) command_line.flags().Add(flag);
  return command_line.Parse(argc, argv);
}

}  // namespace kvrelay
