#include "client/command/flags.h"

#include <CLI/CLI.hpp>

#include "client/command/text_output.h"
#include "common/base/version.h"

namespace kvrelay::command {
namespace {

constexpr int kFailure = 1;
constexpr int kUsageError = 2;

}  // namespace

Flag Flag::Required() const { return Flag(option_->required()); }
Flag Flag::Env(const std::string& variable) const { return Flag(option_->envname(variable)); }
Flag Flag::Excludes(Flag other) const { return Flag(option_->excludes(other.option_)); }
Flag Flag::Needs(Flag other) const { return Flag(option_->needs(other.option_)); }
Flag Flag::Many() const { return Flag(option_->allow_extra_args()); }

int Flags::Run(int argc, char** argv, const char* description,
               const std::function<void(const Flags&)>& declare) {
  CLI::App app(description, "kvrelay");
  app.set_version_flag("--version", Cat("kvrelay ", Version()));
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(34);
  Action chosen;
  declare(Flags(&app, &chosen));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (!chosen) {
    std::cerr << app.help();
    return kUsageError;
  }
  const absl::Status status = chosen();
  if (!status.ok()) PrintError(status);
  return status.ok() ? 0 : kFailure;
}

Flags Flags::Subcommand(const char* name, const char* help, Action action) const {
  const auto choose = [chosen = chosen_, action = std::move(action)] { *chosen = action; };
  return {app_->add_subcommand(name, help)->callback(choose), chosen_};
}

Flags Flags::Family(const char* name, const char* help) const {
  return {app_->add_subcommand(name, help)->require_subcommand(0, 1), chosen_};
}

Flag Flags::Value(const std::string& name, const char* type, const char* help, Parser parse) const {
  const auto take = [app = app_, parse = std::move(parse)](const std::string& value) {
    // CLI11 also reads the environment for subcommands that were not chosen.
    if (!app->parsed()) return;
    if (const absl::Status status = parse(value); !status.ok()) {
      throw CLI::ValidationError(MessageOf(status));
    }
  };
  CLI::Option* option = app_->add_option(name)->description(help)->type_name(type);
  return Flag(option->group(heading_)->take_all()->each(take));
}

Flag Flags::Switch(const char* name, const char* help, std::function<void()> set) const {
  return Flag(app_->add_flag_callback(name, std::move(set), help)->group(heading_));
}

}  // namespace kvrelay::command
