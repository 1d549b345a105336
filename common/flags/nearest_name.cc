#include "common/flags/nearest_name.h"

#include <algorithm>
#include <vector>

namespace kvrelay {
namespace {

// The fewest insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`.
size_t CountTypos(std::string_view a, std::string_view b) {
  std::vector costs(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& cost = costs[i][j] = i + j;
      if (i == 0 || j == 0) continue;
      cost = std::min({costs[i - 1][j] + 1, costs[i][j - 1] + 1,
                       costs[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      const bool is_swap = i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1];
      if (is_swap) cost = std::min(cost, costs[i - 2][j - 2] + 1);
    }
  }
  return costs.back().back();
}

std::string_view WithoutDashes(std::string_view word) {
  return word.substr(std::min(word.find_first_not_of('-'), word.size()));
}

}  // namespace

std::optional<std::string> NearestName(std::string_view word, std::span<const std::string> names) {
  constexpr size_t kMaxWordBytes = 64, kLettersPerTypo = 4, kMinPartBytes = 3;
  word = WithoutDashes(word);
  if (word.size() > kMaxWordBytes || names.empty()) return std::nullopt;
  const auto typos = [word](const std::string& name) {
    return CountTypos(word, WithoutDashes(name));
  };
  const std::string& nearest = *std::ranges::min_element(names, {}, typos);
  if (typos(nearest) <= std::max<size_t>(1, word.size() / kLettersPerTypo)) return nearest;

  const auto is_related = [word](const std::string& whole) {
    const std::string_view name = WithoutDashes(whole);
    return std::min(name.size(), word.size()) >= kMinPartBytes &&
           (name.starts_with(word) || name.ends_with("-" + std::string(word)) ||
            word.starts_with(name));
  };
  if (std::ranges::count_if(names, is_related) != 1) return std::nullopt;
  return *std::ranges::find_if(names, is_related);
}

}  // namespace kvrelay
