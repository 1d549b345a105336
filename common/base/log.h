// The process's log, on standard error. A thin front for spdlog, whose headers are heavy.
#pragma once

#include <string_view>

#include "common/base/status.h"

namespace kvrelay {

enum class LogLevel { kDebug, kInfo, kWarning, kError };
enum class LogFormat { kText, kJson };

// Labels later lines with `program` and drops those below `level`. Call before starting threads.
void ConfigureLog(std::string_view program, LogLevel level, LogFormat format = LogFormat::kText);

bool IsLogged(LogLevel level);
void LogLine(LogLevel level, std::string_view line);

struct RequestLabel {
  std::string_view id;
  std::string_view traceparent;  // empty, or valid
};

void LogRequest(LogLevel level, const RequestLabel& request, std::string_view line);

template <typename... Pieces>
void LogDebug(const Pieces&... pieces) {
  LogLine(LogLevel::kDebug, Cat(pieces...));
}

template <typename... Pieces>
void LogInfo(const Pieces&... pieces) {
  LogLine(LogLevel::kInfo, Cat(pieces...));
}

template <typename... Pieces>
void LogWarning(const Pieces&... pieces) {
  LogLine(LogLevel::kWarning, Cat(pieces...));
}

template <typename... Pieces>
void LogError(const Pieces&... pieces) {
  LogLine(LogLevel::kError, Cat(pieces...));
}

}  // namespace kvrelay
