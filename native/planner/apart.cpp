#include <algorithm>
#include <cmath>
#include <numeric>

#include "planner.hpp"
#include "tables.hpp"

namespace weightsmith {
namespace {

constexpr size_t kFewestValues = 4 * kTile;
// A rarer bin is cheaper as an escape than with a whole slot.
constexpr uint32_t kRarest = 400;
// The bits of each value that speed may cost, beside the hundredth of a bit that so short a state does.
constexpr double kMostWasted = 0.012;

// At least one slot each. Sainte-Laguë's rule shares out the rest, and loses the fewest bits.
Sequence share_slots(const Counts& counts, uint32_t all) {
  Sequence slots(counts.size());
  uint32_t given = 0;
  for (size_t s = 0; s < counts.size(); ++s) {
    given += slots[s] = std::max(1, int32_t(uint64_t{counts[s]} * (kByteSlots - kByteSymbols) / all));
  }
  for (; given < kByteSlots; ++given) {
    size_t best = 0;
    for (size_t s = 1; s < counts.size(); ++s) {
      if (uint64_t{counts[s]} * (2 * slots[best] + 1) > uint64_t{counts[best]} * (2 * slots[s] + 1)) best = s;
    }
    ++slots[best];
  }
  return slots;
}

// A lane wastes a byte and a half. 128 of them keep most processors busy.
uint32_t lanes_log2(size_t count) {
  return count >= 1 << 19 ? 8 : count >= 1 << 17 ? 7 : kFewestByteLanesLog2;
}

}  // namespace

std::optional<ApartPlan> plan_apart(const Block& block, const Plan& plan) {
  const Model& m = plan.model;
  const bool is_plain = m.kind == ModelKind::kMagnitude && m.sign_bits && plan.scales.row_dead.empty();
  const bool has_bins_on_top = m.bits >= 16 && m.shift + 16 >= m.bits && m.shift < m.bits - 1;
  if (block.number.kind != Number::kFloat || block.shape.count < kFewestValues || !is_plain ||
      !has_bins_on_top) {
    return std::nullopt;
  }
  Counts counts;
  for (const int32_t root : plan.roots[0]) counts.push_back(root * root);
  counts.resize(kMaxSymbols);
  const uint32_t all = std::accumulate(counts.begin(), counts.end(), 0u);
  const Counts bins(counts.begin() + kFirstBin, counts.end());
  const Window window = best_window(bins, kByteSymbols - 1);
  auto first = bins.begin() + window.first, stop = first + window.bins;
  while (first < stop && *first < all / kRarest) ++first;
  while (first < stop && stop[-1] < all / kRarest) --stop;
  Counts symbols{all - std::accumulate(first, stop, 0u)};
  symbols.insert(symbols.end(), first, stop);
  Sequence frequencies = share_slots(symbols, all);

  // A zero has raw bits here, to no purpose.
  const Apart apart{m.bits, m.shift, plan.scales.dead, uint32_t(symbols.size())};
  double wasted = double(counts[kZero] + counts[kNegativeZero]) * field_bits(apart);
  for (size_t s = 0; s < symbols.size(); ++s) {
    if (frequencies[s] > kMaxByteFrequency) return std::nullopt;
    if (symbols[s]) wasted += symbols[s] * std::log2(double(symbols[s]) / all * kByteSlots / frequencies[s]);
  }
  if (wasted > kMostWasted * m.bits / 16 * all) return std::nullopt;
  const int32_t origin = m.origin + int32_t(first - bins.begin()) - 1;
  return ApartPlan{apart, lanes_log2(block.shape.count), origin, plan.scales, std::move(frequencies)};
}

}  // namespace weightsmith
