#include "common/base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

namespace kvrelay {
namespace {

spdlog::logger& Logger() {
  // Never destroyed, since gRPC's threads may outlive main().
  static auto* const logger =
      new spdlog::logger("kvrelay", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  return *logger;
}

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::debug, spdlog::level::info,
                                                   spdlog::level::warn, spdlog::level::err};
  return kLevels[static_cast<int>(level)];
}

}  // namespace

void ConfigureLog(std::string_view program, LogLevel level) {
  Logger().set_pattern(Cat("%Y-%m-%d %H:%M:%S.%e ", program, " %^%l%$: %v"));
  Logger().set_level(ToSpdlog(level));
}

void LogLine(LogLevel level, std::string_view line) {
  Logger().log(ToSpdlog(level), spdlog::string_view_t(line.data(), line.size()));
}

}  // namespace kvrelay
