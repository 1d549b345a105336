#include "bench/load/chart.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <cmath>

#include "common/base/status.h"

namespace kvrelay::load {
namespace {

constexpr int kLeft = 52, kRight = 16, kTop = 50, kBottom = 42;
constexpr size_t kMaxTicks = 8;
// These colours can be told apart with colour blindness.
constexpr const char* kColors[] = {"#0b62d6", "#e69f00", "#009e73",
                                   "#8c959f", "#d55e00", "#cc79a7"};

const char* ColorOf(size_t kind) { return kColors[kind % std::size(kColors)]; }

Axis Widened(Axis axis) {
  if (axis.is_logarithmic) {
    axis.low = std::max(axis.low, 1e-3) / 1.1;
    axis.high = std::max(axis.high * 1.1, 2 * axis.low);
  } else if (!(axis.high > axis.low)) {
    axis.high = axis.low + 1;
  }
  return axis;
}

double ShareOf(const Axis& axis, double value) {
  value = std::clamp(value, axis.low, axis.high);
  return axis.is_logarithmic ? std::log(value / axis.low) / std::log(axis.high / axis.low)
                             : (value - axis.low) / (axis.high - axis.low);
}

std::vector<double> LinearTicks(const Axis& axis) {
  const double least = (axis.high - axis.low) / (kMaxTicks - 2),
               power = std::pow(10, std::floor(std::log10(least)));
  const double step = power * (least <= 2 * power ? 2 : least <= 5 * power ? 5 : 10);
  std::vector<double> ticks;
  for (auto i = static_cast<int64_t>(std::ceil(axis.low / step));
       static_cast<double>(i) * step <= axis.high; ++i)
    ticks.push_back(static_cast<double>(i) * step);
  return ticks;
}

std::vector<double> Ticks(const Axis& axis) {
  if (!axis.is_logarithmic || axis.high < 8 * axis.low) return LinearTicks(axis);
  std::vector<double> ticks;
  for (const std::vector<double>& factors : {std::vector<double>{1, 2, 5}, {1}}) {
    ticks.clear();
    for (int exponent = -4; exponent <= 12; ++exponent) {
      for (const double factor : factors) {
        if (const double tick = factor * std::pow(10, exponent);
            tick >= axis.low && tick <= axis.high)
          ticks.push_back(tick);
      }
    }
    if (ticks.size() <= kMaxTicks) break;
  }
  return ticks;
}

std::string Text(double x, double y, std::string_view text, std::string_view style) {
  return Cat(absl::StrFormat(R"(<text x="%.0f" y="%.0f" )", x, y), style, ">", Escape(text),
             "</text>\n");
}

}  // namespace

std::string Escape(std::string_view text) {
  return absl::StrReplaceAll(
      Cat(text), {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

Chart::Chart(std::string title, Axis x, Axis y, int width)
    : title_(std::move(title)),
      x_(Widened(std::move(x))),
      y_(Widened(std::move(y))),
      width_(width) {}

double Chart::X(double value) const {
  return kLeft + ShareOf(x_, value) * (width_ - kLeft - kRight);
}
double Chart::Y(double value) const {
  return kHeight - kBottom - ShareOf(y_, value) * (kHeight - kTop - kBottom);
}

int Chart::AddKind(std::string name) {
  kinds_.push_back(std::move(name));
  return static_cast<int>(kinds_.size()) - 1;
}

void Chart::AddLine(int kind, const std::vector<std::pair<double, double>>& points, bool has_dots) {
  std::string places;
  for (const auto& [x, y] : points) {
    absl::StrAppendFormat(&places, "%.1f,%.1f ", X(x), Y(y));
    if (has_dots)
      absl::StrAppendFormat(&marks_, R"(<circle cx="%.1f" cy="%.1f" r="3" fill="%s"/>)", X(x), Y(y),
                            ColorOf(kind));
  }
  absl::StrAppendFormat(
      &marks_, "<polyline points=\"%s\" fill=\"none\" stroke=\"%s\" stroke-width=\"2\"/>\n", places,
      ColorOf(kind));
}

void Chart::AddBar(int kind, double left, double right, double y, std::string_view tooltip) {
  if (right <= left) return;
  absl::StrAppendFormat(&marks_,
                        "<rect x=\"%.1f\" y=\"%.2f\" width=\"%.2f\" height=\"%.2f\" "
                        "fill=\"%s\"><title>%s</title></rect>\n",
                        X(left), Y(y + 1), X(right) - X(left),
                        std::max(0.7, 0.85 * (Y(y) - Y(y + 1))), ColorOf(kind), Escape(tooltip));
}

void Chart::AddRule(double y) {
  absl::StrAppendFormat(&marks_,
                        "<path d=\"M%d %.1fH%d\" stroke=\"black\" stroke-dasharray=\"4 3\"/>\n",
                        kLeft, Y(y), width_ - kRight);
}

std::string Chart::Svg(int offset) const {
  std::string svg = absl::StrFormat(
      R"(<svg xmlns="http://www.w3.org/2000/svg" x="%d" width="%d" height="%d" viewBox="0 0 %d %d" role="img" font-family="sans-serif" font-size="11">)"
      "\n<title>%s</title><rect width=\"100%%\" height=\"100%%\" fill=\"white\"/>\n",
      offset, width_, kHeight, width_, kHeight, Escape(title_));
  svg += Text(kLeft, 18, title_, R"(font-size="13" font-weight="bold")");
  double left = kLeft;
  for (size_t kind = 0; kind < kinds_.size(); ++kind) {
    absl::StrAppendFormat(&svg, R"(<rect x="%.0f" y="28" width="10" height="10" fill="%s"/>)", left,
                          ColorOf(kind));
    svg += Text(left + 14, 37, kinds_[kind], "");
    left += 26 + 6.2 * static_cast<double>(kinds_[kind].size());
  }
  for (const double tick : Ticks(x_)) {
    absl::StrAppendFormat(&svg, R"(<path d="M%.1f %dV%d" stroke="#e1e4e8"/>)", X(tick), kTop,
                          kHeight - kBottom);
    svg += Text(X(tick), kHeight - kBottom + 14, Cat(tick), R"(text-anchor="middle")");
  }
  for (const double tick : Ticks(y_)) {
    absl::StrAppendFormat(&svg, R"(<path d="M%d %.1fH%d" stroke="#e1e4e8"/>)", kLeft, Y(tick),
                          width_ - kRight);
    svg += Text(kLeft - 6, Y(tick) + 4, Cat(tick), R"(text-anchor="end")");
  }
  svg += Text((kLeft + width_ - kRight) / 2.0, kHeight - 10, x_.title, R"(text-anchor="middle")");
  svg += Text(-(kTop + kHeight - kBottom) / 2.0, 14, y_.title,
              R"x(text-anchor="middle" transform="rotate(-90)")x");
  return Cat(svg, marks_, "</svg>\n");
}

}  // namespace kvrelay::load
