// From counts of symbols to a table.
#pragma once

#include "sample.hpp"

namespace weightsmith {

using Counts = std::vector<uint32_t>;

struct Table {
  Sequence roots;
  double bits;  // of the table itself, and of the block's symbols that the counts stand for
};

Table fit_table(const Counts& counts, const Sample& sample);

}  // namespace weightsmith
