// The tables of a report, for the terminal and for HTML alike.
#pragma once

#include <span>

#include "bench/load/record.h"

namespace kvrelay::load {

struct Table {
  std::string title;
  std::vector<std::vector<std::string>> rows;  // The first row is the heading.
};

std::vector<Table> TablesOf(std::span<const Series> report);

// Returns the caveats on the figures, and an example of each kind of error.
std::vector<std::string> NotesOf(std::span<const Series> report);

std::string AsText(std::span<const Series> report);
// Sets out a report for the terminal.
std::string LayOut(std::span<const std::string> headlines, std::span<const Table> tables,
                   std::span<const std::string> notes);

// Returns the run that represents a series. For a sweep, that is the run at the goodput of its
// first limits.
const Run& ChosenRun(const Series& series);

// Formats a number with about three digits, or NaN as "-".
std::string Figure(double value);
// Formats limits as "tight (500 ms, 50 ms)".
std::string Describe(const Limits& limits);

}  // namespace kvrelay::load
