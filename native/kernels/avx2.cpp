#include <immintrin.h>

#define WEIGHTSMITH_VECTOR_BYTES 32
#include "avx2_bytes.hpp"
#include "codebooks.hpp"
#include "crc32c.hpp"
#include "grids.hpp"
#include "half_rounds.hpp"
#include "rounds.hpp"
#include "searches.hpp"
#include "shuffles.hpp"
#include "sums.hpp"

namespace weightsmith {
namespace {

struct Avx2 {
  using V = Vector;
  static constexpr size_t kWidth = 8;

  static __m128i half(const void* data) { return _mm_loadu_si128(static_cast<const __m128i*>(data)); }

  static __m128i low_words(V value) {
    const __m256i words = __m256i(value & 0xffff);
    return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  }

  static V widen(uint8_t, const uint8_t* data) {
    return V(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(data))));
  }
  static V widen(uint16_t, const uint8_t* data) { return V(_mm256_cvtepu16_epi32(half(data))); }
  static V widen(uint32_t, const uint8_t* data) { return load<V>(data); }

  static void narrow(uint8_t, uint8_t* data, V value) {
    store(data, 0, _mm_cvtsi128_si64(_mm_packus_epi16(low_words(value & 0xff), __m128i{})));
  }
  static void narrow(uint16_t, uint8_t* data, V value) { store(data, 0, low_words(value)); }
  static void narrow(uint32_t, uint8_t* data, V value) { store(data, 0, value); }

  static V sides(const int16_t* sides) { return V(_mm256_cvtepi16_epi32(half(sides))); }
  static V bins(const uint8_t* symbols, const int16_t* origins) {
    return widen(uint8_t{}, symbols) + sides(origins);
  }
  static V gather(const uint32_t* table, V index) {
    return V(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(index), 4));
  }
  static V divide(V x, V divisor) { return divide_by_reciprocal(x, divisor); }
  static bool any(V value) { return !_mm256_testz_si256(__m256i(value), __m256i(value)); }

  static void spill(V& x, V fullness, V limit, uint8_t*& top) {
    const SignedVector fits = as_signed(fullness) < as_signed(limit);
    const unsigned mask = _mm256_movemask_ps(__m256(fits)) ^ 0xff;
    store(top, 0, _mm_shuffle_epi8(low_words(x), half(kShuffles.gather[mask])));
    top += 2 * _mm_popcnt_u32(mask);
    x = V(_mm256_srlv_epi32(__m256i(x), __m256i(~fits & 16)));
  }

  static void refill(V& x, const uint8_t*& top) {
    const SignedVector low = x >> 16 == 0;
    const unsigned mask = _mm256_movemask_ps(__m256(low));
    top -= 2 * _mm_popcnt_u32(mask);
    const V words = V(_mm256_cvtepu16_epi32(_mm_shuffle_epi8(half(top), half(kShuffles.spread[mask]))));
    x = x << as_unsigned(low & 16) | words;
  }
};

}  // namespace

const Kernels kAvx2 = {
    "avx2", 8, nullptr, encode_any<Avx2>, decode_any<Avx2>, expand_sides, sum_rows, sum_columns,
    snap_to_grid, read_off_grid, search_scales, search_codebook, kApartKernels<Avx2Bytes, Avx2>, crc32c,
};

}  // namespace weightsmith
