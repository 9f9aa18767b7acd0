#include <algorithm>
#include <cmath>
#include <numeric>

#include "../kernels/models.hpp"
#include "planner.hpp"
#include "scales.hpp"
#include "tables.hpp"

namespace weightsmith {
namespace {

// Two mantissa bits in the bin save 0.06 bits a value on bell-shaped data, and a third under 0.005.
constexpr uint32_t kMantissaBitsInBin = 2;

// The bins of one doubling differ in width, so sliding them past each other costs this many bits a value.
constexpr double kCostOfLevels = 0.025;

constexpr uint32_t kFewBins = kFewSymbols - kFirstBin, kManyBins = kMaxSymbols - kFirstBin;
constexpr uint32_t kSpan = 1024;  // the bins that are counted

struct Window {
  uint32_t first, bins, inside;
};

// The run of at most `most` bins that holds the most values.
Window best_window(const Counts& counts, uint32_t first, uint32_t stop, uint32_t most) {
  Window best{first, 0, 0};
  for (uint32_t end = first, inside = 0; end < stop; ++end) {
    inside += counts[end] - (end >= first + most ? counts[end - most] : 0);
    const uint32_t bins = std::min(most, end + 1 - first);
    if (inside > best.inside) best = {end + 1 - bins, bins, inside};
  }
  return best;
}

// Completes a plan whose origin is that of the span to count.
Candidate fit(Plan plan, const Sample& sample) {
  Model& m = plan.model;
  const std::vector<int16_t> sides = sample.sides(plan.scales);

  // Three passes, so that the first two vectorise. After the span come the shared symbols.
  std::vector<uint16_t> places(sample.size());
  const uint32_t mask = ~0u >> (32 - m.bits + m.sign_bits), top = m.bits - 1, shift = m.shift, origin = m.origin;
  for (size_t i = 0; i < places.size(); ++i) {
    const uint32_t value = sample.values[i], bin = ((value & mask) >> shift) - (sides[i] >> kDeadBits) - origin;
    places[i] = uint16_t(value << (32 - top) == 0 ? kSpan + kZero + (value >> top) : std::min(bin, kSpan));
  }
  uint32_t dead = 0;
  for (size_t i = 0; i < places.size(); ++i) dead += places[i] < kSpan ? sides[i] & ((1 << kDeadBits) - 1) : 0;
  Counts counts(kSpan + kFirstBin);
  for (const uint16_t place : places) ++counts[place];

  uint32_t first = 0, stop = kSpan;
  while (first < stop && !counts[first]) ++first;
  while (first < stop && !counts[stop - 1]) --stop;
  const uint32_t counted = std::accumulate(&counts[first], &counts[stop], 0u);
  Window window = best_window(counts, first, stop, kFewBins);
  if (counted - window.inside > sample.size() / 1024) window = best_window(counts, first, stop, kManyBins);

  Counts symbols(counts.begin() + kSpan, counts.end());
  symbols[kEscape] += counted - window.inside;
  symbols.insert(symbols.end(), &counts[window.first], &counts[window.first + window.bins]);
  m.origin += window.first;
  m.bins = window.bins;

  Table table = fit_table(symbols, sample);
  const double raw = double(window.inside) * (m.shift + m.sign_bits) - dead + double(symbols[kEscape]) * m.bits;
  const double bits = table.bits + raw * sample.weight() + scales_bits(plan.scales);
  plan.roots = {std::move(table.roots)};
  return {std::move(plan), bits};
}

}  // namespace

Candidate plan_magnitudes(const Block& block, const Sample& sample) {
  const bool is_float = block.number.kind == Number::kFloat;
  const uint32_t bits = uint32_t(8 * block.shape.width), mantissa_bits = block.number.mantissa_bits;
  const uint32_t all = ~0u >> (32 - bits), mask = all >> is_float;
  const uint32_t float_shift = is_float && bits > 8 ? mantissa_bits - kMantissaBitsInBin : 0;
  const Matrix logs{block.values, block.shape.width, block.shape.count, block.shape.row_length, mask, float_shift};
  const std::vector<RowSums> rows = sum_rows(logs);
  uint32_t any_bits = 0;
  for (const RowSums& row : rows) any_bits |= row.any_bits;

  Plan plan{};
  Model& m = plan.model;
  m.kind = ModelKind::kMagnitude;
  m.bits = bits;
  m.contexts = 1;
  m.sign_bits = any_bits > mask;
  const uint32_t shift = is_float ? float_shift : std::max(bit_width(any_bits | 1), 8u) - 8;
  m.shift = std::max(shift, dead_bits(any_bits, bits - 1));
  find_dead_bits(rows, block.shape.row_length, m.shift, plan.scales);

  if (is_float && m.shift == float_shift) {
    uint64_t total = 0, present = 1;
    for (const RowSums& row : rows) {
      total += row.logs;
      present += row.present;
    }
    m.origin = int32_t(total / present) - int32_t(kSpan / 2);
    Plan levelled = plan;
    const double saved = find_levels(logs, rows, float(1 << (mantissa_bits - m.shift)), levelled.scales);
    if (saved > kCostOfLevels) {
      Candidate with = fit(std::move(levelled), sample), without = fit(std::move(plan), sample);
      return with.bits < without.bits ? std::move(with) : std::move(without);
    }
  }
  return fit(std::move(plan), sample);
}

}  // namespace weightsmith
