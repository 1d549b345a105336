#include "common/model/calibration/calibration_progress.h"

#include <unistd.h>

#include <string>

#include "common/base/log.h"
#include "common/base/progress_bar.h"

namespace kvrelay {
namespace {

constexpr Duration kFirstReportDelay = std::chrono::seconds(1);
constexpr Duration kBarInterval = std::chrono::milliseconds(100);
constexpr Duration kLogInterval = std::chrono::seconds(15);
constexpr char kActivity[] = "calibrating int4 weights";

}  // namespace

CalibrationProgress::CalibrationProgress(std::FILE* out, TimePoint start)
    : out_(out),
      is_terminal_(isatty(fileno(out)) == 1 && IsLogged(LogLevel::kInfo)),
      start_(start),
      next_report_(start + kFirstReportDelay) {}

CalibrationProgress::~CalibrationProgress() {
  if (is_terminal_ && has_reported_) std::fputc('\n', out_);
}

void CalibrationProgress::Update(double share, TimePoint now) {
  if (now < next_report_ && !(share >= 1 && has_reported_)) return;
  has_reported_ = true;
  next_report_ = now + (is_terminal_ ? kBarInterval : kLogInterval);
  const std::string figures = Cat(static_cast<int>(100 * share), "% after ",
                                  static_cast<int>(ToSeconds(now - start_)), " s");
  if (is_terminal_) return DrawProgressBar(out_, kActivity, share, figures);
  LogInfo(kActivity, ": ", figures);
}

}  // namespace kvrelay
