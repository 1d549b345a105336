#include "common/flags/command_line.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <span>

#include "common/base/status.h"
#include "common/base/version.h"
#include "common/flags/nearest_name.h"

namespace kvrelay {
namespace {

std::vector<std::string> FlagNames(const CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }
  return names;
}

std::vector<std::string> SubcommandNames(const CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::App* each : app.get_subcommands(/*filter=*/nullptr)) {
    names.push_back(each->get_name());
    names.insert(names.end(), each->get_aliases().begin(), each->get_aliases().end());
  }
  return names;
}

// Says what was probably meant by the first word that was not understood.
void SuggestName(const CLI::App& app) {
  if (const std::vector<std::string> unknown = app.remaining(); !unknown.empty()) {
    const std::string word = unknown.front().substr(0, unknown.front().find('='));
    const auto meant =
        NearestName(word, word.starts_with('-') ? FlagNames(app) : SubcommandNames(app));
    if (meant && *meant != word)
      std::cerr << "Did you mean " << *meant << ", not " << word << "?\n";
    return;
  }
  for (const CLI::App* chosen : app.get_subcommands()) SuggestName(*chosen);
}

// The words that may follow `earlier`. After a flag they are the choices that its help lists.
std::vector<std::string> NextWords(const CLI::App& app, std::span<const std::string> earlier,
                                   bool wants_flag) {
  for (const CLI::App* each : app.get_subcommands(/*filter=*/nullptr)) {
    if (!earlier.empty() && each->check_name(earlier.front())) {
      return NextWords(*each, earlier.subspan(1), wants_flag);
    }
  }
  if (wants_flag) return FlagNames(app);
  if (earlier.empty()) return SubcommandNames(app);
  const CLI::Option* const flag = app.get_option_no_throw(earlier.back());
  if (flag == nullptr || !earlier.back().starts_with('-')) return {};
  const auto is_literal = [](absl::string_view word) {
    return !word.empty() && std::ranges::none_of(word, absl::ascii_isupper);
  };
  return absl::StrSplit(flag->get_type_name(), '|', is_literal);
}

// Bash gives the cursor's place in characters of UTF-8.
std::string_view FirstCharacters(std::string_view text, size_t count) {
  const auto end =
      std::ranges::find_if(text, [&](char byte) { return (byte & 0xC0) != 0x80 && count-- == 0; });
  return {text.begin(), end};
}

void PrintCompletions(const CLI::App& app) {
  const char* const line = std::getenv("COMP_LINE");
  const char* const point = std::getenv("COMP_POINT");
  if (line == nullptr) return;
  const std::string typed(
      FirstCharacters(line, ParseNumber<size_t>(point ? point : "").value_or(SIZE_MAX)));
  // Bash also starts a word after the sign in --flag=value.
  const size_t start = typed.find_last_of(" =") + 1;
  const std::string partial = typed.substr(start);
  const std::vector<std::string> words =
      absl::StrSplit(typed.substr(0, start), absl::ByAnyChar(" ="), absl::SkipEmpty());
  if (words.empty()) return;
  for (const std::string& word :
       NextWords(app, std::span(words).subspan(1), partial.starts_with('-'))) {
    if (word.starts_with(partial)) std::cout << word << '\n';
  }
}

}  // namespace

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

FlagGroup FlagGroup::AlsoCalled(const char* name) const { return {app_->alias(name), chosen_}; }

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
  if (argc > 1 && std::string_view(argv[1]) == "--complete") {
    PrintCompletions(*app_);
    return 0;
  }
  try {
    app_->parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (app_->exit(error) == 0) return 0;
    SuggestName(*app_);
    return kUsageExitCode;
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
