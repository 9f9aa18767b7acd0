// Blocks with few distinct values, as quantised weights have once they are floats again.
#pragma once

#include <optional>

#include "planner/sample.hpp"

namespace weightsmith {

constexpr size_t kMaxPalette = 16384;

inline size_t index_width(size_t palette_size) { return palette_size <= 256 ? 1 : 2; }

struct Palette {
  std::vector<uint32_t> values;  // in numeric order, so that near values have near indices
  std::vector<uint8_t> indices;  // of `index_width` bytes each
};

// The block as a palette, if that should take fewer than `bits_to_beat`.
std::optional<Palette> find_palette(const Block& block, const Sample& sample, double bits_to_beat);

}  // namespace weightsmith
