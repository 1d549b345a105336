// Charts as SVG, without scripts.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvrelay::load {

// Makes text safe between tags and in quoted attributes.
std::string Escape(std::string_view text);

struct Axis {
  std::string title;
  double low = 0;
  double high = 1;
  bool is_logarithmic = false;
};

// One chart. Marks are placed by their data values, and each kind of mark gets an entry in the
// legend.
class Chart {
 public:
  static constexpr int kWidth = 400;
  static constexpr int kHeight = 300;

  Chart(std::string title, Axis x, Axis y, int width = kWidth);

  // Adds a kind of mark, and returns its number.
  int AddKind(std::string name);
  void AddLine(int kind, const std::vector<std::pair<double, double>>& points, bool has_dots);
  // Adds a horizontal bar from `left` to `right`, between the heights `y` and `y` + 1.
  void AddBar(int kind, double left, double right, double y, std::string_view tooltip);
  void AddRule(double y);

  // `offset` is the chart's x position within a larger picture.
  std::string Svg(int offset = 0) const;

 private:
  double X(double value) const;
  double Y(double value) const;

  const std::string title_;
  const Axis x_;
  const Axis y_;
  const int width_;
  std::vector<std::string> kinds_;
  std::string marks_;
};

}  // namespace kvrelay::load
