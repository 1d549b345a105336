#include "common/hub/progress.h"

#include <absl/strings/str_format.h>
#include <unistd.h>

#include <algorithm>

#include "common/base/progress_bar.h"
#include "common/base/status.h"
#include "common/base/units.h"

namespace kvrelay::hub {
namespace {

constexpr Duration kBarInterval = std::chrono::milliseconds(100);
constexpr Duration kLineInterval = std::chrono::seconds(5);

}  // namespace

Progress::Progress(std::FILE* out, std::string name, int64_t done_bytes,
                   std::optional<int64_t> total_bytes)
    : out_(out),
      is_terminal_(out != nullptr && isatty(fileno(out)) == 1),
      name_(std::move(name)),
      first_bytes_(done_bytes),
      done_bytes_(done_bytes),
      total_bytes_(total_bytes) {}

Progress::~Progress() {
  Print();
  if (is_terminal_) std::fputc('\n', out_);
}

void Progress::Update(int64_t done_bytes) {
  done_bytes_ = done_bytes;
  first_bytes_ = std::min(first_bytes_, done_bytes);
  if (Clock::now() - last_print_ >= (is_terminal_ ? kBarInterval : kLineInterval)) Print();
}

void Progress::Print() {
  last_print_ = Clock::now();
  if (out_ == nullptr) return;
  double share = 0;
  if (total_bytes_)
    share = *total_bytes_ > 0 ? static_cast<double>(done_bytes_) / *total_bytes_ : 1;
  const std::string amount = total_bytes_
                                 ? absl::StrFormat("%3d%% of %s", static_cast<int>(100 * share),
                                                   FormatBytes(*total_bytes_))
                                 : FormatBytes(done_bytes_);
  const double seconds = std::max(ToSeconds(last_print_ - start_), 1e-3);
  const std::string figures =
      Cat(amount, ", ", FormatBytes(static_cast<int64_t>((done_bytes_ - first_bytes_) / seconds)),
          "/s");
  if (is_terminal_) {
    DrawProgressBar(out_, name_, share, figures);
  } else {
    std::fputs(Cat("downloading ", name_, ": ", figures, "\n").c_str(), out_);
  }
  std::fflush(out_);
}

}  // namespace kvrelay::hub
