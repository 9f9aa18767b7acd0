// What byte_rounds.hpp needs of AVX2.
#pragma once

#include <immintrin.h>

#include "byte_rounds.hpp"
#include "shuffles.hpp"

namespace weightsmith {
namespace {

struct Avx2Bytes {
  using V = Words;
  using Finder = Search<Avx2Bytes>;

  static void narrow(uint8_t, uint8_t* data, V value) {
    const __m256i words = __m256i(value);
    store(data, 0, _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }
  static V sides(const int16_t* sides) { return load<V>(reinterpret_cast<const uint8_t*>(sides)); }
  static V bins(const uint8_t* symbols, const int16_t* origins) {
    return V(_mm256_cvtepu8_epi16(load<__m128i>(symbols))) + sides(origins);
  }

  static Bytes repeated(const uint8_t* table) {
    return Bytes(_mm256_broadcastsi128_si256(load<__m128i>(table)));
  }
  static Bytes pick(Bytes table, Bytes index) {
    return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
  }

  // Half of the lanes each, as words, in the order that packing undoes.
  static __m256i firsts(Pair x) { return _mm256_unpacklo_epi8(__m256i(x.low), __m256i(x.high)); }
  static __m256i seconds(Pair x) { return _mm256_unpackhi_epi8(__m256i(x.low), __m256i(x.high)); }

  static Bytes high_product(Pair a, Pair b) {
    return Bytes(_mm256_packus_epi16(_mm256_mulhi_epu16(firsts(a), firsts(b)),
                                     _mm256_mulhi_epu16(seconds(a), seconds(b))));
  }

  static Bytes low_product(Bytes a, Bytes b) {
    return Bytes((Words(a) * Words(b) & 0xff) | (Words(a) >> 8) * (Words(b) & 0xff00));
  }

  // The instruction takes `frequency` as signed, which is why the format holds it under 128.
  static Pair product_plus(Bytes high, Bytes frequency, Bytes offset) {
    constexpr uint8_t kSplit[] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    const Pair terms{high, offset}, factors{frequency, Bytes{} + 1};
    const Bytes first = pick(Bytes(_mm256_maddubs_epi16(firsts(terms), firsts(factors))), repeated(kSplit));
    const Bytes second =
        pick(Bytes(_mm256_maddubs_epi16(seconds(terms), seconds(factors))), repeated(kSplit));
    return {Bytes(_mm256_unpacklo_epi64(__m256i(first), __m256i(second))),
            Bytes(_mm256_unpackhi_epi64(__m256i(first), __m256i(second)))};
  }

  static uint32_t bits_of(SignedBytes mask) { return _mm256_movemask_epi8(__m256i(mask)); }

  static Pair spilled(Pair x, Bytes frequency, uint8_t*& top) {
    const SignedBytes full = x.high >= frequency;
    const uint32_t bits = bits_of(full);
    alignas(32) uint8_t lows[32];
    store(lows, 0, x.low);
    asm("" : "+m"(lows));  // or the compiler takes the vector apart in registers
    for (size_t i = 0; i < 32; i += 8) {
      const uint8_t eight = uint8_t(bits >> i);
      const __m128i packed = _mm_shuffle_epi8(_mm_cvtsi64_si128(load<int64_t>(lows + i)),
                                              load<__m128i>(kShuffles.gather_bytes[eight]));
      store(top, 0, _mm_cvtsi128_si64(packed));
      top += _mm_popcnt_u32(eight);
    }
    return {full ? x.high : x.low, x.high & ~Bytes(full)};
  }

  static Pair refilled(Pair x, const uint8_t*& top) {
    const SignedBytes wanting = x.high == 0;
    const uint32_t bits = bits_of(wanting);
    const uint8_t* const second = top - _mm_popcnt_u32(bits >> 16);
    top -= _mm_popcnt_u32(bits);
    // Minus the number of lanes that want a byte, up to each one, in either half of the vector.
    SignedBytes counts = wanting + SignedBytes(_mm256_slli_si256(__m256i(wanting), 1));
    counts += SignedBytes(_mm256_slli_si256(__m256i(counts), 2));
    counts += SignedBytes(_mm256_slli_si256(__m256i(counts), 4));
    counts += SignedBytes(_mm256_slli_si256(__m256i(counts), 8));
    const Bytes bytes = Bytes(_mm256_set_m128i(load<__m128i>(second), load<__m128i>(top)));
    const Bytes moved = x.low & Bytes(wanting);
    return {(x.low ^ moved) | pick(bytes, Bytes(~(counts & wanting))), x.high | moved};
  }

  static uint64_t zeros_among_64(const uint8_t* bytes) {
    return bits_of(load<Bytes>(bytes, 0) == 0) | uint64_t{bits_of(load<Bytes>(bytes, 1) == 0)} << 32;
  }

  static uint64_t lowest_bit(uint64_t bits) { return _tzcnt_u64(bits); }
};

}  // namespace
}  // namespace weightsmith
