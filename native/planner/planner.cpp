#include "planner.hpp"

#include <algorithm>

namespace weightsmith {
namespace {

// More lanes hide more latency, but each wastes about three bytes: that is held to a five-hundredth of the
// block. A block of some length gets a vector's worth whatever it costs.
uint32_t lanes_log2(const Candidate& candidate, size_t count) {
  const uint32_t most = candidate.plan.model.kind == ModelKind::kMagnitude ? 8 : 7;
  const uint32_t least = count >= 8192 ? 5 : count >= 2048 ? 4 : count >= 256 ? 2 : 0;
  return std::clamp(bit_width(uint64_t(candidate.bits / (500 * 24)) | 1) - 1, least, most);
}

}  // namespace

// A table of s symbols from n values wastes about s / n bits a value, and deltas have many tables.
size_t sample_size(const Block& block) {
  if (block.base || block.number.kind != Number::kFloat) return 1 << 16;
  if (block.shape.width == 1) return std::clamp<size_t>(block.shape.count / 16, 1 << 14, 1 << 16);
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
  best.plan.lanes_log2 = lanes_log2(best, block.shape.count);
  return best;
}

}  // namespace weightsmith
