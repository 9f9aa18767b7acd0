// CRC-32C (Castagnoli). Polynomials are bit-reversed, as the processors' instructions have them.
#pragma once

#include "../bytes.hpp"

#ifdef __SSE4_2__
#include <immintrin.h>
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#endif

namespace weightsmith {
namespace {

constexpr uint32_t times_x(uint32_t a) { return a >> 1 ^ (a & 1 ? 0x82f63b78 : 0); }

#if defined(__SSE4_2__) || defined(__ARM_FEATURE_CRC32)

#ifdef __SSE4_2__
inline uint64_t with_8_bytes(uint64_t crc, uint64_t bytes) { return _mm_crc32_u64(crc, bytes); }
inline uint32_t with_byte(uint32_t crc, uint8_t byte) { return _mm_crc32_u8(crc, byte); }
#else
inline uint64_t with_8_bytes(uint64_t crc, uint64_t bytes) { return __crc32cd(uint32_t(crc), bytes); }
inline uint32_t with_byte(uint32_t crc, uint8_t byte) { return __crc32cb(crc, byte); }
#endif

constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; b; b <<= 1, a = times_x(a)) product ^= b >> 31 ? a : 0;
  return product;
}

constexpr uint32_t x_to_the(size_t exponent) {
  uint32_t power = 0x80000000;
  for (uint32_t square = times_x(power); exponent; exponent /= 2, square = multiply(square, square)) {
    if (exponent % 2) power = multiply(power, square);
  }
  return power;
}

inline uint32_t with_bytes(uint32_t crc, const uint8_t* data, size_t size) {
  for (; size >= 8; data += 8, size -= 8) crc = uint32_t(with_8_bytes(crc, load<uint64_t>(data)));
  for (; size > 0; --size) crc = with_byte(crc, *data++);
  return crc;
}

#if defined(__VPCLMULQDQ__) && defined(__AVX512F__)

// Each stretch is multiplied out to where the next lies, and added to it. That leaves one with the same sum.
uint32_t crc32c(const uint8_t* data, size_t size) {
  constexpr size_t kVectors = 4, kStretch = 64 * kVectors;
  if (size < kStretch) return ~with_bytes(~0u, data, size);
  constexpr uint32_t kFirst = x_to_the(8 * kStretch + 31), kSecond = x_to_the(8 * kStretch - 33);
  const __m512i factors = _mm512_broadcast_i32x4(_mm_set_epi64x(kSecond, kFirst));
  __m512i sums[kVectors];
  for (size_t v = 0; v < kVectors; ++v) sums[v] = load<__m512i>(data, v);
  sums[0] ^= _mm512_maskz_set1_epi32(1, -1);
  for (data += kStretch, size -= kStretch; size >= kStretch; data += kStretch, size -= kStretch) {
    for (size_t v = 0; v < kVectors; ++v) {
      sums[v] = _mm512_clmulepi64_epi128(sums[v], factors, 0x00) ^
                _mm512_clmulepi64_epi128(sums[v], factors, 0x11) ^ load<__m512i>(data, v);
    }
  }
  uint8_t left[kStretch];
  for (size_t v = 0; v < kVectors; ++v) store(left, v, sums[v]);
  return ~with_bytes(with_bytes(0, left, kStretch), data, size);
}

#else

// The instruction takes three cycles and several can run at once, so stretches are summed side by side.
uint32_t crc32c(const uint8_t* data, size_t size) {
  constexpr size_t kStretches = 6, kStretch = 1 << 14;
  constexpr uint32_t kFactor = x_to_the(8 * kStretch);  // what a stretch of zero bytes multiplies a sum by
  uint32_t crc = ~0u;
  for (; size >= kStretches * kStretch; data += kStretches * kStretch, size -= kStretches * kStretch) {
    uint64_t sums[kStretches] = {crc};
    for (size_t i = 0; i < kStretch / 8; ++i) {
      for (size_t s = 0; s < kStretches; ++s)
        sums[s] = with_8_bytes(sums[s], load<uint64_t>(data + s * kStretch, i));
    }
    crc = uint32_t(sums[0]);
    for (size_t s = 1; s < kStretches; ++s) crc = multiply(crc, kFactor) ^ uint32_t(sums[s]);
  }
  return ~with_bytes(crc, data, size);
}

#endif

#else

// after[k][b] is the sum of byte b with k zero bytes after it.
struct CrcTables {
  uint32_t after[8][256] = {};

  constexpr CrcTables() {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (auto& table : after) {
        for (int bit = 0; bit < 8; ++bit) crc = times_x(crc);
        table[byte] = crc;
      }
    }
  }
};

uint32_t crc32c(const uint8_t* data, size_t size) {
  static const CrcTables tables;
  uint32_t crc = ~0u;
  for (; size >= 8; data += 8, size -= 8) {
    const uint64_t word = load<uint64_t>(data) ^ crc;
    crc = 0;
    for (int k = 0; k < 8; ++k) crc ^= tables.after[7 - k][word >> 8 * k & 0xff];
  }
  for (; size > 0; --size) crc = crc >> 8 ^ tables.after[0][(crc ^ *data++) & 0xff];
  return ~crc;
}

#endif

}  // namespace
}  // namespace weightsmith
