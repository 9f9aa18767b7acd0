#include "tables.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace weightsmith {

double binary_entropy(double some, double all) {
  const double p = some / all;
  return 0 < some && some < all ? -p * std::log2(p) - (1 - p) * std::log2(1 - p) : 0;
}

Window best_window(const Counts& counts, uint32_t most) {
  uint32_t first = 0, stop = uint32_t(counts.size());
  while (first < stop && !counts[first]) ++first;
  while (first < stop && !counts[stop - 1]) --stop;
  Window best{first, 0, 0};
  for (uint32_t end = first, inside = 0; end < stop; ++end) {
    inside += counts[end] - (end >= first + most ? counts[end - most] : 0);
    const uint32_t bins = std::min(most, end + 1 - first);
    if (inside > best.inside) best = {end + 1 - bins, bins, inside};
  }
  return best;
}

// A count's noise is the same size everywhere on the scale of its square root, so that is what is rounded.
Table fit_table(const Counts& counts, const Sample& sample) {
  const float total = float(std::accumulate(counts.begin(), counts.end(), uint32_t{0}));
  const float step = std::max(sample.complete() ? 1.4f : 0.7f, std::sqrt(total) / 200);
  const auto root_of = [&](uint32_t count) {
    return std::max(1, int32_t(std::sqrt(float(count)) / step + 0.5f));
  };

  Table table{Sequence(counts.size()), 0};
  uint32_t seen = 0, seen_once = 0;
  float bits = 0;
  for (size_t symbol = 0; symbol < counts.size(); ++symbol) {
    if (const uint32_t count = counts[symbol]) {
      table.roots[symbol] = root_of(count);
      bits += count * std::log2(total / count);
      seen += 1;
      seen_once += count == 1;
    }
  }
  // Symbols that the sample missed are about as common as those that it saw once.
  table.roots[kEscape] = root_of(counts[kEscape] + (sample.complete() ? 0 : seen_once / 2));
  while (table.roots.back() == 0) table.roots.pop_back();

  const double overfit = sample.complete() ? 0 : 1.44 * seen;
  table.bits = (bits + overfit) * sample.weight() + roots_bits(table.roots);
  return table;
}

}  // namespace weightsmith
