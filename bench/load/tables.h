// The tables of a report, for the terminal and for HTML alike.
#pragma once

#include <span>

#include "bench/load/record.h"

namespace kvrelay::load {

struct Table {
  std::string title;
  std::vector<std::vector<std::string>> rows;  // the first is the head
};

std::vector<Table> TablesOf(std::span<const Series> report);

// What a reader must know before trusting the figures, and an example of each kind of error.
std::vector<std::string> NotesOf(std::span<const Series> report);

std::string AsText(std::span<const Series> report);

// The run that stands for a series: of a sweep, the one at its first limits' goodput.
const Run& ChosenRun(const Series& series);

// About three digits, or "-" for NaN.
std::string Figure(double value);
// "tight (500 ms, 50 ms)"
std::string Describe(const Limits& limits);

}  // namespace kvrelay::load
