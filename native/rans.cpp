#include "rans.hpp"

#include <algorithm>

#include "scratch.hpp"
#include "sides.hpp"
#include "stack.hpp"

namespace weightsmith {
namespace {

// Frequencies that sum to kSlots: one for each symbol that is present, and the rest shared out.
Sequence frequencies_of(const Sequence& roots) {
  uint64_t total = 0, spare = kSlots;
  for (const int32_t root : roots) {
    total += root * root;
    spare -= root > 0;
  }
  Sequence frequencies(roots.size());
  int32_t left = kSlots;
  for (size_t s = 0; s < roots.size(); ++s) {
    left -= frequencies[s] = roots[s] ? 1 + int32_t(spare * roots[s] * roots[s] / total) : 0;
  }
  frequencies[std::max_element(roots.begin(), roots.end()) - roots.begin()] += left;
  return frequencies;
}

const uint32_t* symbol_entries(const Plan& plan) {
  thread_local Scratch<uint32_t> scratch;
  uint32_t* const entries = scratch.reserve(kMaxContexts * kMaxSymbols);
  for (size_t context = 0; context < plan.roots.size(); ++context) {
    const Sequence frequencies = frequencies_of(plan.roots[context]);
    uint32_t* const table = entries + context * kMaxSymbols;
    std::fill_n(table, kMaxSymbols, frequencies[kEscape]);
    for (uint32_t symbol = 0, start = 0; symbol < frequencies.size(); start += frequencies[symbol++]) {
      if (frequencies[symbol]) table[symbol] = start << 16 | frequencies[symbol];
    }
  }
  return entries;
}

const uint32_t* slot_entries(const Plan& plan) {
  thread_local Scratch<uint32_t> scratch;
  uint32_t* const entries = scratch.reserve(kMaxContexts * kSlots);
  uint32_t* next = entries;
  for (const Sequence& roots : plan.roots) {
    const Sequence frequencies = frequencies_of(roots);
    for (uint32_t symbol = 0; symbol < frequencies.size(); ++symbol) {
      const uint32_t frequency = frequencies[symbol], first = (frequency - 1) << 20 | symbol << kSlotBits;
      for (uint32_t offset = 0; offset < frequency; ++offset) next[offset] = first + offset;
      next += frequency;
    }
  }
  return entries;
}

// A block cut into tiles. Values left over after the last whole round make a tile of their own.
class Tiling {
 public:
  struct Part {
    size_t start, count;
    Lanes lanes;
    const Kernels& kernels;
  };

  Tiling(const Plan& plan, Shape shape, const uint8_t* base)
      : shape_(shape),
        base_(base),
        sides_(plan.scales, shape),
        sides_vary_(plan.scales.varies()),
        dead_varies_(!plan.scales.row_dead.empty()),
        lanes_(size_t{1} << plan.lanes_log2),
        whole_(shape.count - shape.count % lanes_),
        kernels_(lanes_ % kernels().width ? kPortable : kernels()) {
    std::fill_n(states_, lanes_, kStateFloor);
    if (!sides_vary_) std::fill_n(tile_sides_, std::min(kTile, shape.count), int16_t(plan.scales.dead));
  }

  size_t parts() const { return (whole_ + kTile - 1) / kTile + (whole_ < shape_.count); }
  Lanes lanes() { return {states_, lanes_}; }

  Part part(size_t index) {
    const size_t start = index * kTile, left_over = shape_.count - whole_;
    if (start < whole_) return {start, std::min(kTile, whole_ - start), lanes(), kernels_};
    return {whole_, left_over, {states_, left_over}, kPortable};
  }

  template <class Byte>
  Tile<Byte> tile(const Part& part, Byte* values) {
    if (sides_vary_) sides_.expand(part.start, part.count, tile_sides_);
    const size_t offset = part.start * shape_.width;
    return {values + offset, base_ ? base_ + offset : nullptr, tile_sides_, part.count, dead_varies_};
  }

 private:
  Shape shape_;
  const uint8_t* base_;
  Sides sides_;
  bool sides_vary_, dead_varies_;
  size_t lanes_, whole_;
  const Kernels& kernels_;
  alignas(64) uint32_t states_[kMaxLanes];
  alignas(64) int16_t tile_sides_[kTile];
};

}  // namespace

size_t rans_slack() { return kReach + kOverreach + 4 * kMaxLanes; }

uint8_t* rans_encode(const Plan& plan, const Block& block, uint8_t* out, const uint8_t* limit) {
  Tiling tiling(plan, block.shape, block.base);
  const uint32_t* const entries = symbol_entries(plan);
  for (size_t index = tiling.parts(); index-- > 0;) {
    if (out > limit) return nullptr;
    const Tiling::Part part = tiling.part(index);
    out = part.kernels.encode(plan.model, entries, tiling.tile(part, block.values), part.lanes, out);
  }
  const Lanes lanes = tiling.lanes();
  std::memcpy(out, lanes.states, 4 * lanes.count);
  out += 4 * lanes.count;
  return out > limit ? nullptr : out;
}

void rans_decode(const Plan& plan, const uint8_t* data, size_t size, Shape shape, const uint8_t* base,
                 uint8_t* values) {
  Tiling tiling(plan, shape, base);
  const Lanes lanes = tiling.lanes();
  Stack stack(data, size, lanes.states, 4 * lanes.count);
  const uint32_t* entries[2] = {};
  for (size_t index = 0; index < tiling.parts(); ++index) {
    const Tiling::Part part = tiling.part(index);
    const bool searches =
        part.kernels.searches_symbols && part.kernels.searches_symbols(plan.model, part.lanes.count);
    if (!entries[searches]) entries[searches] = searches ? symbol_entries(plan) : slot_entries(plan);
    stack.pop([&](const uint8_t* top) {
      return part.kernels.decode(plan.model, entries[searches], tiling.tile(part, values), part.lanes, top);
    });
  }
  stack.finish(
      std::all_of(lanes.states, lanes.states + lanes.count, [](uint32_t x) { return x == kStateFloor; }));
}

}  // namespace weightsmith
