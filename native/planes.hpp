// Numbers of a few bits, as records of quantised weights hold them, to a byte each and back.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace weightsmith {

// `size` bytes of each record. Each run of `stride` gives the lowest `bits` of every byte, then the next.
struct Plane {
  size_t offset, size, bits, stride;
  unsigned shift;  // of its bits within the numbers

  size_t numbers() const { return size * 8 / bits; }
};

// Row `i` of the numbers belongs to record `order[i]`.
struct Records {
  size_t size;
  const uint32_t* order;
  size_t count;
};

// Sets the plane's bits in the numbers, where they must be zero.
void unpack_plane(const uint8_t* data, Records records, Plane plane, uint8_t* numbers);

void pack_plane(const uint8_t* numbers, Records records, Plane plane, uint8_t* data);

// From two's complement to sign and magnitude, or back.
void flip_negatives(uint8_t* numbers, size_t count);

// Orders records by how large their float16 scales are for their rows. Returns where each class ends.
using ClassEnds = std::array<size_t, 4>;
ClassEnds order_by_class(const uint8_t* scales, size_t count, size_t per_row, uint32_t* order);

}  // namespace weightsmith
