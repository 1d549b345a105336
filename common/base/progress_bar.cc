#include "common/base/progress_bar.h"

#include <absl/strings/str_format.h>
#include <sys/ioctl.h>

#include <string>

namespace kvrelay {
namespace {

constexpr int kBarWidth = 16;

int TerminalWidth(std::FILE* terminal) {
  winsize size{};
  return ioctl(fileno(terminal), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

void DrawProgressBar(std::FILE* terminal, std::string_view name, double share,
                     std::string_view figures) {
  const std::string bar(static_cast<int>(share * kBarWidth), '#');
  const std::string line =
      absl::StrFormat("%-24s [%-*s] %s", std::string(name), kBarWidth, bar, std::string(figures));
  // A line that wraps could not be overwritten.
  std::fprintf(terminal, "\r%.*s\033[K", TerminalWidth(terminal) - 1, line.c_str());
  std::fflush(terminal);
}

}  // namespace kvrelay
