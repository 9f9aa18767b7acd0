#include <algorithm>
#include <functional>
#include <numeric>

#include "../kernels/models.hpp"
#include "../scratch.hpp"
#include "planner.hpp"
#include "scales.hpp"
#include "tables.hpp"

namespace weightsmith {
namespace {

constexpr int32_t kLevelSpan = 128;  // the levels that are told apart, around the median
constexpr uint32_t kCoarsestContextShift = 3;

// The sample's symbols counted level by level, from which any grouping into contexts can be costed.
struct Tally {
  int32_t first_level;
  std::vector<Counts> by_level;
  double raw_bits;
};

template <class T>
T median(std::vector<T> values) {
  std::nth_element(values.begin(), values.begin() + values.size() / 2, values.end());
  return values[values.size() / 2];
}

// Every so many of `value_at(0 .. count)`: enough for a median.
template <class ValueAt>
auto thinned(size_t count, ValueAt value_at) {
  std::vector<decltype(value_at(0))> values;
  for (size_t i = 0, step = count / 512 | 1; i < count; i += step) values.push_back(value_at(i));
  return values;
}

template <class Rule>
Tally tally(const Plan& plan, const Sample& sample) {
  const Model& m = plan.model;
  const Rule rule(m);
  const std::vector<int16_t> sides = sample.sides(plan.scales);
  const auto given = [&](size_t i) {
    return Given<uint32_t>{m.uses_base ? sample.bases[i] : m.centre, uint32_t(sides[i])};
  };
  const auto level = [&](size_t i) { return int32_t(rule.level(given(i))); };

  Tally tally{median(thinned(sample.size(), level)) - kLevelSpan / 2, std::vector<Counts>(kLevelSpan), 0};
  uint64_t raw_bits = 0;
  for (size_t i = 0; i < sample.size(); ++i) {
    const Token<uint32_t> token = tokenize(rule, sample.values[i], given(i));
    Counts& counts = tally.by_level[std::clamp(level(i) - tally.first_level, 0, kLevelSpan - 1)];
    if (counts.empty()) counts.resize(kFirstBin + rule.bins);
    ++counts[token.symbol];
    raw_bits += token.symbol == kEscape ? m.bits : token.width;
  }
  tally.raw_bits = double(raw_bits);
  return tally;
}

// The levels that are left when the rarest at each end are dropped: those share the nearest context.
std::pair<int32_t, int32_t> common_levels(const Tally& tally, size_t total) {
  const auto trim = [&](int32_t level, int32_t step) {
    for (size_t passed = 0;; level += step) {
      for (const uint32_t count : tally.by_level[level]) passed += count;
      if (passed > total / 400) return level;
    }
  };
  return {trim(0, 1), trim(kLevelSpan - 1, -1)};
}

Candidate group(Plan plan, const Tally& tally, const Sample& sample, int32_t first, uint32_t contexts,
                uint32_t shift) {
  std::vector<Counts> counts(contexts, Counts(1));
  for (int32_t level = 0; level < kLevelSpan; ++level) {
    const Counts& own = tally.by_level[level];
    Counts& sums = counts[std::min(uint32_t(std::max(level - first, 0)) >> shift, contexts - 1)];
    sums.resize(std::max(sums.size(), own.size()));
    for (size_t symbol = 0; symbol < own.size(); ++symbol) sums[symbol] += own[symbol];
  }
  plan.model.origin = tally.first_level + first;
  plan.model.contexts = contexts;
  plan.model.context_shift = shift;
  double bits = tally.raw_bits * sample.weight() + scales_bits(plan.scales);
  for (const Counts& context : counts) {
    Table table = fit_table(context, sample);
    bits += table.bits;
    plan.roots.push_back(std::move(table.roots));
  }
  return {std::move(plan), bits};
}

// Completes a plan with the grouping of levels into contexts that costs least.
template <class Rule>
Candidate fit(const Plan& plan, const Sample& sample) {
  const Tally counted = tally<Rule>(plan, sample);
  const auto [first, last] = common_levels(counted, sample.size());
  Plan unlevelled = plan;
  unlevelled.scales.row_levels = unlevelled.scales.column_levels = {};
  Candidate best = group(std::move(unlevelled), counted, sample, first, 1, 0);
  // A float's exponent moves its level by four, so with no other levels finer contexts would stay empty.
  for (uint32_t shift = plan.scales.has_levels() ? 0 : 2; shift <= kCoarsestContextShift; ++shift) {
    const uint32_t contexts = (uint32_t(last - first) >> shift) + 1;
    if (contexts == 1 || contexts > kMaxContexts) continue;
    Candidate other = group(plan, counted, sample, first, contexts, shift);
    if (other.bits < best.bits) best = std::move(other);
  }
  return best;
}

// Calls `visit(i, value, base)` for each value of the block.
template <class Visit>
void for_each_pair(const Block& block, const Model& m, Visit visit) {
  with_word(block.shape.width,
            [&, count = block.shape.count, values = block.values, base = block.base](auto word) {
              using Word = decltype(word);
              if (m.uses_base) {
                for (size_t i = 0; i < count; ++i) visit(i, load<Word>(values, i), load<Word>(base, i));
              } else {
                for (size_t i = 0, centre = m.centre; i < count; ++i)
                  visit(i, load<Word>(values, i), uint32_t(centre));
              }
            });
}

uint32_t size_of(uint32_t difference) { return as_signed(difference) < 0 ? 0 - difference : difference; }

// Enough bins for differences up to `largest`.
uint32_t bins_for(const Model& m, uint32_t largest) { return Difference<uint32_t>(m).split(largest).bin + 1; }

Plan delta_plan(ModelKind kind, const Block& block, bool uses_base) {
  Plan plan{};
  plan.model.kind = kind;
  plan.model.bits = uint32_t(8 * block.shape.width);
  plan.model.uses_base = uses_base;
  plan.model.contexts = 1;
  return plan;
}

}  // namespace

Candidate plan_integer_deltas(const Block& block, const Sample& sample, bool uses_base) {
  Plan plan = delta_plan(ModelKind::kIntegerDelta, block, uses_base);
  Model& m = plan.model;
  if (!uses_base) {
    const uint32_t bias = block.number.kind == Number::kSigned ? 1u << (m.bits - 1) : 0;
    m.centre = bias ^ median(thinned(sample.size(), [&](size_t i) { return sample.values[i] ^ bias; }));
  }
  thread_local Scratch<uint32_t> scratch;
  uint32_t* __restrict const sizes = scratch.reserve(block.shape.count);
  for_each_pair(block, m, [sizes, rule = IntegerDelta<uint32_t>(m)](size_t i, uint32_t value, uint32_t base) {
    sizes[i] = size_of(rule.subtract(value, base));
  });
  const uint32_t any_bits = std::accumulate(sizes, sizes + block.shape.count, 0u, std::bit_or<>());
  m.precision = block.shape.count < 16384 || any_bits >> 12 ? 2 : 3;  // finer bins need longer tables
  m.bins = bins_for(m, std::min(any_bits, 0x80000000));
  find_levels(sizes, block.shape, plan.scales);
  return fit<IntegerDelta<uint32_t>>(plan, sample);
}

Candidate plan_float_deltas(const Block& block, const Sample& sample) {
  Plan plan = delta_plan(ModelKind::kFloatDelta, block, true);
  Model& m = plan.model;
  m.shift = block.number.mantissa_bits;
  m.precision = block.shape.count < 16384 ? 1 : 2;
  uint32_t any_bits = 0;
  for_each_pair(block, m, [&](size_t, uint32_t value, uint32_t base) { any_bits |= value | base; });
  const uint32_t dead = plan.scales.dead = dead_bits(any_bits, m.shift);
  const uint32_t mask = ~0u >> (33 - m.bits);
  m.bins = bins_for(m, mask >> dead);

  // Four times the logarithm of each change: that of its count of steps, plus the step's.
  thread_local Scratch<uint16_t> scratch;
  uint16_t* __restrict const logs = scratch.reserve(block.shape.count);
  for_each_pair(block, m, [=, shift = m.shift](size_t i, uint32_t value, uint32_t base) {
    const uint32_t steps = size_of(((value & mask) >> dead) - ((base & mask) >> dead));
    const uint32_t log = (bit_cast<uint32_t>(as_signed(steps) + 0.5f) >> 21) + ((base & mask) >> shift << 2);
    logs[i] = uint16_t(value & mask && base & mask ? log : 0);
  });
  const Matrix matrix{
      reinterpret_cast<const uint8_t*>(logs), 2, block.shape.count, block.shape.row_length, 0xffff, 0};
  find_levels(matrix, sum_rows(matrix), 4, plan.scales);
  return fit<FloatDelta<uint32_t>>(plan, sample);
}

}  // namespace weightsmith
