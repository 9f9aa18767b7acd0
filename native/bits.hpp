// Bit streams, first bit highest, and the Exp-Golomb codes written in them.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "errors.hpp"

#ifdef _MSC_VER
#include <intrin.h>
#endif

namespace weightsmith {

// The number of binary digits in a value that is not zero.
inline unsigned bit_width(uint64_t value) {
#ifdef _MSC_VER
  unsigned long top;
  _BitScanReverse64(&top, value);
  return top + 1;
#else
  return 64 - __builtin_clzll(value);
#endif
}

inline uint64_t swap_bytes(uint64_t value) {
#ifdef _MSC_VER
  return _byteswap_uint64(value);
#else
  return __builtin_bswap64(value);
#endif
}

// H.264's order: 0, 1, -1, 2, -2.
inline uint64_t fold_sign(int64_t value) { return 2 * uint64_t(value < 0 ? -value : value) - (value > 0); }

inline int64_t unfold_sign(uint64_t folded) {
  const int64_t negative = int64_t(folded & 1) - 1;
  return (int64_t((folded + 1) >> 1) ^ negative) - negative;
}

inline unsigned golomb_length(uint64_t value, unsigned order) {
  return 2 * bit_width(value + (uint64_t{1} << order)) - order - 1;
}

// Writes to memory that has room for all the bits and 8 bytes more.
class BitWriter {
 public:
  explicit BitWriter(uint8_t* out) : out_(out) {}

  // `count` is from 1 to 56, and `value` fits in it.
  void put(uint64_t value, unsigned count) {
    pending_ = pending_ << count | value;
    pending_count_ += count;
    const uint64_t word = swap_bytes(pending_ << (64 - pending_count_));
    std::memcpy(out_, &word, 8);
    out_ += pending_count_ / 8;
    pending_count_ %= 8;
  }

  void put_unsigned(uint64_t value, unsigned order = 0) {
    const uint64_t shifted = value + (uint64_t{1} << order);
    const unsigned digits = bit_width(shifted), zeros = digits - order - 1;
    if (zeros + digits <= 56) return put(shifted, zeros + digits);
    put(0, zeros);
    put(shifted, digits);
  }

  void put_signed(int64_t value, unsigned order = 0) { put_unsigned(fold_sign(value), order); }

  // The end of the stream, with its last byte padded with zeros.
  uint8_t* finish() const { return out_ + (pending_count_ > 0); }

 private:
  uint8_t* out_;
  uint64_t pending_ = 0;
  unsigned pending_count_ = 0;
};

class BitReader {
 public:
  BitReader(const uint8_t* data, size_t size) : data_(data), size_(size) {}

  // `count` is from 1 to 56.
  uint64_t get(unsigned count) {
    const uint64_t value = peek() >> (64 - count);
    skip(count);
    return value;
  }

  // Values stay under 2^35.
  uint64_t get_unsigned(unsigned order = 0) {
    const uint64_t window = peek();
    const unsigned zeros = 64 - bit_width(window | 1), digits = zeros + order + 1;
    require(digits <= 35, "a code is too long or cut short");
    if (zeros + digits <= 56) {
      skip(zeros + digits);
      return (window >> (64 - zeros - digits)) - (uint64_t{1} << order);
    }
    skip(zeros);
    return get(digits) - (uint64_t{1} << order);
  }

  int64_t get_signed(unsigned order = 0) { return unfold_sign(get_unsigned(order)); }

  size_t bytes_read() const { return (position_ + 7) / 8; }

 private:
  // At least the next 57 bits, with zeros past the end.
  uint64_t peek() const {
    const size_t byte = position_ / 8;
    uint64_t word = 0;
    if (size_ - byte >= 8) {
      std::memcpy(&word, data_ + byte, 8);
    } else if (size_ > byte) {
      std::memcpy(&word, data_ + byte, size_ - byte);
    }
    return swap_bytes(word) << position_ % 8;
  }

  void skip(unsigned count) {
    position_ += count;
    require(position_ <= 8 * size_, "the data ends too soon");
  }

  const uint8_t* data_;
  size_t size_;
  size_t position_ = 0;
};

}  // namespace weightsmith
