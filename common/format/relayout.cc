#include "common/format/relayout.h"

#include <algorithm>
#include <map>

namespace kvrelay {

Relayout SharePages(std::span<const PagedSequence> sequences, int old_page_size, int page_size) {
  Relayout layout;
  std::vector<Relayout::Piece> fullest;       // [new page] from the sequence that fills most of it
  std::map<std::vector<int>, int> by_source;  // the first old slot in its page, then the old pages
  for (int s = 0; s < std::ssize(sequences); ++s) {
    const auto [pages, num_tokens] = sequences[s];
    std::vector<int>& table = layout.tables.emplace_back();
    for (int first = 0; first < num_tokens; first += page_size) {
      const int count = std::min(page_size, num_tokens - first);
      std::vector<int> source = {first % old_page_size};
      source.insert(source.end(), pages.begin() + first / old_page_size,
                    pages.begin() + (first + count - 1) / old_page_size + 1);
      const auto [entry, is_new] = by_source.emplace(std::move(source), layout.num_pages);
      const int page = table.emplace_back(entry->second);
      if (is_new) fullest.resize(++layout.num_pages);
      if (count > fullest[page].count) fullest[page] = {s, first, count, page * page_size};
    }
  }
  for (const Relayout::Piece& piece : fullest) {
    Relayout::Piece* const last = layout.pieces.empty() ? nullptr : &layout.pieces.back();
    if (last && last->sequence == piece.sequence &&
        last->first_token + last->count == piece.first_token &&
        last->first_slot + last->count == piece.first_slot) {
      last->count += piece.count;
    } else {
      layout.pieces.push_back(piece);
    }
  }
  return layout;
}

Relayout OnePageEach(std::span<const PagedSequence> sequences, int page_size) {
  Relayout layout{.num_pages = static_cast<int>(sequences.size())};
  for (int s = 0; s < layout.num_pages; ++s) {
    std::vector<int>& table = layout.tables.emplace_back();
    if (sequences[s].num_tokens == 0) continue;
    table.push_back(s);
    layout.pieces.push_back({s, 0, sequences[s].num_tokens, s * page_size});
  }
  return layout;
}

}  // namespace kvrelay
