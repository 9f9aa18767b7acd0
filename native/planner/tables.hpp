// From counts of symbols to a table.
#pragma once

#include "sample.hpp"

namespace weightsmith {

using Counts = std::vector<uint32_t>;

struct Table {
  Sequence roots;
  double bits;  // of the table itself, and of the block's symbols that the counts stand for
};

// The bits that it takes to say whether a value is among `some` of `all`.
double binary_entropy(double some, double all);

Table fit_table(const Counts& counts, const Sample& sample);

struct Window {
  uint32_t first, bins, inside;
};

// The run of at most `most` bins that holds the most values.
Window best_window(const Counts& counts, uint32_t most);

}  // namespace weightsmith
