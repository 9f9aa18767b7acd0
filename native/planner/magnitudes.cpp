#include <algorithm>
#include <numeric>

#include "../kernels/models.hpp"
#include "planner.hpp"
#include "scales.hpp"
#include "tables.hpp"

namespace weightsmith {
namespace {

// The bins of one doubling differ in width, so sliding them past each other costs this many bits a value.
constexpr double kCostOfLevels = 0.025;

constexpr uint32_t kFewBins = kFewSymbols - kFirstBin, kManyBins = kMaxSymbols - kFirstBin;
constexpr uint32_t kSpan = 1024;  // the bins that are counted

// The sample counted by bin over a span, then its shared symbols, and then the span again for negative
// values.
struct Tally {
  Counts counts;
  uint32_t dead_bits;  // in all the values that are in the span
};
constexpr uint32_t kShared = kSpan, kNegative = kSpan + kFirstBin;

Tally tally(const Plan& plan, const Sample& sample) {
  const Model& m = plan.model;
  const std::vector<int16_t> sides = sample.sides(plan.scales);
  const bool skewed = m.kind == ModelKind::kSkewed;
  const uint32_t mask = ~0u >> (32 - m.bits + m.sign_bits + skewed), negative = skewed ? kNegative : 0;
  const uint32_t top = m.bits - 1, shift = m.shift, origin = m.origin;

  // Finding places and counting them are apart, so that the finding vectorises.
  std::vector<uint16_t> places(sample.size());
  Tally tally{Counts(kNegative + kSpan), 0};
  uint32_t dead_bits = 0;
  for (size_t i = 0; i < places.size(); ++i) {
    const uint32_t value = sample.values[i], sign = value >> top, side = sides[i];
    const uint32_t bin = ((value & mask) >> shift) - Given<uint32_t>{0, side}.level() - origin;
    const bool is_zero = value << (32 - top) == 0, is_binned = !is_zero & (bin < kSpan);
    places[i] =
        uint16_t(is_binned ? bin + (negative & (0 - sign)) : kShared + (is_zero ? kZero + sign : kEscape));
    dead_bits += is_binned ? Given<uint32_t>{0, side}.dead() : 0;
  }
  for (const uint16_t place : places) ++tally.counts[place];
  tally.dead_bits = dead_bits;
  return tally;
}

// Completes a plan whose origin is that of the span to count.
Candidate fit(Plan plan, const Sample& sample) {
  Model& m = plan.model;
  const auto [counts, dead_bits] = tally(plan, sample);
  Counts sizes(kSpan);
  for (uint32_t bin = 0; bin < kSpan; ++bin) sizes[bin] = counts[bin] + counts[kNegative + bin];
  const uint32_t counted = std::accumulate(sizes.begin(), sizes.end(), 0u);

  const bool skewed = m.kind == ModelKind::kSkewed;
  Window window = best_window(sizes, skewed ? kManyBins / 2 : kFewBins);
  if (!skewed && counted - window.inside > sample.size() / 1024) window = best_window(sizes, kManyBins);
  m.origin += window.first;
  m.bins = window.bins;

  Counts symbols(&counts[kShared], &counts[kNegative]);
  symbols[kEscape] += counted - window.inside;
  const auto first = counts.begin() + window.first;
  symbols.insert(symbols.end(), first, first + window.bins);
  if (skewed) symbols.insert(symbols.end(), first + kNegative, first + kNegative + window.bins);

  Table table = fit_table(symbols, sample);
  const double raw =
      double(window.inside) * (m.shift + m.sign_bits) - dead_bits + double(symbols[kEscape]) * m.bits;
  const double bits = table.bits + raw * sample.weight() + scales_bits(plan.scales);
  plan.roots = {std::move(table.roots)};
  return {std::move(plan), bits};
}

// Whether one sign is so much commoner that coding it repays a table of twice the size, and a slower path.
bool is_skewed(const Sample& sample, uint32_t bits) {
  constexpr double kLeastSaving = 0.03, kTableBits = 200;
  uint32_t negative = 0, present = 0;
  for (const uint32_t value : sample.values) {
    const uint32_t is_present = value << (33 - bits) != 0;
    negative += is_present & value >> (bits - 1);
    present += is_present;
  }
  const double saved = present * (1 - binary_entropy(negative, present));
  return saved > kLeastSaving * sample.size() && saved * sample.weight() > kTableBits;
}

}  // namespace

Candidate plan_magnitudes(const Block& block, const Sample& sample) {
  const bool is_float = block.number.kind == Number::kFloat;
  const uint32_t bits = uint32_t(8 * block.shape.width), mantissa_bits = block.number.mantissa_bits;
  const uint32_t all = ~0u >> (32 - bits), mask = all >> is_float;
  const uint32_t float_shift = is_float && bits > 8 ? mantissa_bits - kMantissaBitsInBin : 0;
  const Matrix logs{block.values, block.shape.width, block.shape.count, block.shape.row_length,
                    mask,         float_shift};
  const std::vector<RowSums> rows = sum_rows(logs);
  uint32_t any_bits = 0;
  for (const RowSums& row : rows) any_bits |= row.any_bits;

  Plan plan{};
  Model& m = plan.model;
  m.kind = ModelKind::kMagnitude;
  m.bits = bits;
  m.contexts = 1;
  m.sign_bits = any_bits > mask;
  if (m.sign_bits && is_skewed(sample, bits)) {
    m.kind = ModelKind::kSkewed;
    m.sign_bits = 0;
  }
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
