// Bare Exp-Golomb streams of 32-bit integers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace weightsmith {

constexpr unsigned kMaxGolombOrder = 31;

enum class SignForm {
  kUnsigned,  // the values are uint32_t; in the other forms, int32_t
  kH264,      // 0, 1, -1, 2, -2 are coded as 0, 1, 2, 3, 4
  kSignBit,   // the size, and then a bit that is 1 if the value is negative
};

struct GolombCode {
  unsigned order;
  SignForm form;
};

uint64_t golomb_bits(const uint8_t* values, size_t count, GolombCode code);

// `out` has room for `golomb_bits` and 8 bytes more. Returns the bytes written.
size_t golomb_encode(const uint8_t* values, size_t count, GolombCode code, uint8_t* out);

// Returns the bytes read. Throws Corrupt.
size_t golomb_decode(const uint8_t* data, size_t size, GolombCode code, size_t count, uint8_t* values);

}  // namespace weightsmith
