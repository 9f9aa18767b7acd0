// A whole array as a run of frames, coded by several threads. A frame is a block's size, its CRC-32C, and the
// block.
#pragma once

#include <algorithm>

#include "block.hpp"

namespace weightsmith {

constexpr size_t kFrameHeader = 8;

// An array of any size, and the number of values in each of its blocks but the last.
struct Layout {
  Shape whole;
  size_t block_values;

  size_t blocks() const { return (whole.count + block_values - 1) / block_values; }
  size_t offset(size_t block) const { return block * block_values * whole.width; }
  Shape shape(size_t block) const {
    return {whole.width, std::min(block_values, whole.count - block * block_values), whole.row_length};
  }
};

size_t frames_room(Layout layout, unsigned threads);

// Returns the size written, which does not depend on `threads`.
size_t encode_frames(const uint8_t* values, Layout layout, Number number, unsigned threads, uint8_t* out);

// Throws Corrupt.
void decode_frames(const uint8_t* data, size_t size, Layout layout, unsigned threads, uint8_t* values);

}  // namespace weightsmith
