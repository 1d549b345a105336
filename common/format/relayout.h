#pragma once

#include <span>
#include <vector>

namespace kvrelay {

// A sequence's page table. Equal page numbers must mean equal KV.
struct PagedSequence {
  std::span<const int> pages;
  int num_tokens;
};

// Sequences laid out afresh, in pages that are numbered from 0.
struct Relayout {
  // Consecutive tokens of one sequence, and the consecutive new slots that they fill.
  struct Piece {
    int sequence;
    int first_token;
    int count;
    int first_slot;
  };

  std::vector<std::vector<int>> tables;
  int num_pages = 0;
  std::vector<Piece> pieces;  // ascending by slot; each used slot is in one
};

// New pages that would hold the same old slots are one page, so what forks share stays shared.
Relayout SharePages(std::span<const PagedSequence> sequences, int old_page_size, int page_size);

// Sequence i gets page i.
Relayout OnePageEach(std::span<const PagedSequence> sequences, int page_size);

}  // namespace kvrelay
