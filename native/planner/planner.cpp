#include "planner.hpp"

#include <algorithm>

namespace weightsmith {
namespace {

// Each lane wastes about three bytes, and it takes 128 to keep a wide vector unit busy.
uint32_t lanes_log2(size_t count) {
  if (count >= 32768) return 7;
  if (count >= 8192) return 5;
  return count >= 2048 ? 4 : count >= 256 ? 2 : 0;
}

}  // namespace

// A table of s symbols from n values wastes about s / n bits a value, and deltas have many tables.
size_t sample_size(const Block& block) {
  if (block.base || block.number.kind != Number::kFloat) return 1 << 17;
  return std::clamp<size_t>(block.shape.count / 48, 4096, 16384);
}

Candidate choose_plan(const Block& block, const Sample& sample) {
  Candidate best = plan_magnitudes(block, sample);
  const auto consider = [&](Candidate other) {
    if (other.bits < best.bits) best = std::move(other);
  };
  if (block.number.kind != Number::kFloat) {
    consider(plan_integer_deltas(block, sample, false));
    if (block.base) consider(plan_integer_deltas(block, sample, true));
  } else if (block.base) {
    consider(plan_float_deltas(block, sample));
  }
  best.plan.lanes_log2 = lanes_log2(block.shape.count);
  return best;
}

}  // namespace weightsmith
