// A block: a bounded run of values that is coded on its own. docs/format.md specifies the bytes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace weightsmith {

constexpr size_t kMaxBlockValues = size_t{1} << 20;

// What the decoder must be told. The last row may be short.
struct Shape {
  size_t width;  // bytes in a value: 1, 2, 4 or 8
  size_t count, row_length;

  size_t bytes() const { return width * count; }
  size_t rows() const { return (count + row_length - 1) / row_length; }
};

// What only the encoder needs to know of the values.
struct Number {
  enum Kind { kUnsigned, kSigned, kFloat } kind;
  uint32_t mantissa_bits;
};

struct Block {
  Shape shape;
  Number number;
  const uint8_t* values;
  const uint8_t* base;     // as many values again to predict from, or null
  bool may_split = false;  // allow the mode with raw bits apart, which never lies inside another
};

// The room that encoding needs. What it keeps is at most one byte more than the values.
size_t encoding_room(Shape shape);

// Returns the size written.
size_t encode_block(const Block& block, uint8_t* out);

// `base` may be null if the block does not use one. Throws Corrupt.
void decode_block(const uint8_t* data, size_t size, Shape shape, const uint8_t* base, uint8_t* values);

struct Checksums {
  uint32_t stored, content;
};

// Whether a block with no base decoded, and both it and its values have their checksums.
bool decode_checked(const uint8_t* data, size_t size, Shape shape, Checksums sums, uint8_t* values);

// As `decode_block`, for a block inside another, which never has its raw bits apart.
void decode_inner_block(const uint8_t* data, size_t size, Shape shape, const uint8_t* base, uint8_t* values);

}  // namespace weightsmith
