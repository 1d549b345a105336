#include "common/base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include "common/base/json_string.h"
#include "common/base/traceparent.h"

namespace kvrelay {
namespace {

LogFormat log_format = LogFormat::kText;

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

void Write(LogLevel level, std::string_view text) {
  Logger().log(ToSpdlog(level), spdlog::string_view_t(text.data(), text.size()));
}

std::string Member(std::string_view name, std::string_view value) {
  return Cat(",\"", name, "\":", JsonString(value));
}

}  // namespace

void ConfigureLog(std::string_view program, LogLevel level, LogFormat format) {
  log_format = format;
  Logger().set_pattern(format == LogFormat::kJson
                           ? Cat(R"({"time":"%Y-%m-%dT%H:%M:%S.%e%z","level":"%l")",
                                 Member("program", program), "%v}")
                           : Cat("%Y-%m-%d %H:%M:%S.%e ", program, " %^%l%$: %v"));
  Logger().set_level(ToSpdlog(level));
}

bool IsLogged(LogLevel level) { return Logger().should_log(ToSpdlog(level)); }

void LogLine(LogLevel level, std::string_view line) {
  log_format == LogFormat::kJson ? Write(level, Member("message", line)) : Write(level, line);
}

void LogRequest(LogLevel level, const RequestLabel& request, std::string_view line) {
  const std::string_view trace = TraceIdOf(request.traceparent);
  if (log_format == LogFormat::kText) {
    return Write(level,
                 Cat("request ", request.id, trace.empty() ? "" : ", trace ", trace, ": ", line));
  }
  Write(level, Cat(Member("request_id", request.id), trace.empty() ? "" : Member("trace_id", trace),
                   Member("message", line)));
}

}  // namespace kvrelay
