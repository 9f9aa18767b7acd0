// Sixteen numbers of 32 bits under AVX2, whole or as halves, and the moves of words to and from the stack.
#pragma once

#include <immintrin.h>

#include "rounds.hpp"
#include "shuffles.hpp"

namespace weightsmith {
namespace {

constexpr size_t kWords = 16;

// Unlike the operators, these give zero for a count of 16.
inline Words shift_left(Words w, int count) { return Words(_mm256_slli_epi16(__m256i(w), count)); }
inline Words shift_right(Words w, int count) { return Words(_mm256_srli_epi16(__m256i(w), count)); }

inline Words widened(const uint8_t* bytes) { return Words(_mm256_cvtepu8_epi16(load<__m128i>(bytes))); }

inline void store_narrowed(uint8_t* bytes, Words w) {
  store(bytes, 0,
        _mm_packus_epi16(_mm256_castsi256_si128(__m256i(w)), _mm256_extracti128_si256(__m256i(w), 1)));
}

inline bool any_of(SignedWords mask) { return _mm256_movemask_epi8(__m256i(mask)) != 0; }

// One instruction, where `?:` would first compare the mask with zero.
inline Words choose(SignedWords mask, Words yes, Words no) {
  return Words(_mm256_blendv_epi8(__m256i(no), __m256i(yes), __m256i(mask)));
}

// In the order that needs no move across the middle of a vector: 0-3 and 8-11, then
// 4-7 and 12-15.
struct Wholes {
  Vector first, second;

  static Wholes at(const void* data) {
    const auto* parts = static_cast<const __m128i*>(data);
    return {Vector(_mm256_loadu2_m128i(parts + 2, parts)), Vector(_mm256_loadu2_m128i(parts + 3, parts + 1))};
  }

  void write(void* data) const {
    auto* parts = static_cast<__m128i*>(data);
    _mm256_storeu2_m128i(parts + 2, parts, __m256i(first));
    _mm256_storeu2_m128i(parts + 3, parts + 1, __m256i(second));
  }
};

struct Halves {
  Words low, high;

  static Halves of(Wholes wholes) {
    const __m256i apart =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i first = _mm256_shuffle_epi8(__m256i(wholes.first), apart);
    const __m256i second = _mm256_shuffle_epi8(__m256i(wholes.second), apart);
    return {Words(_mm256_unpacklo_epi64(first, second)), Words(_mm256_unpackhi_epi64(first, second))};
  }

  Wholes wholes() const {
    return {Vector(_mm256_unpacklo_epi16(__m256i(low), __m256i(high))),
            Vector(_mm256_unpackhi_epi16(__m256i(low), __m256i(high)))};
  }
};

inline Halves plus(Halves x, Words term) {
  const Words sum = x.low + term;
  return {sum, x.high + 1 + as_unsigned(sum >= term)};
}

inline Halves product_plus(Words a, Words b, Words term) {
  return plus({a * b, Words(_mm256_mulhi_epu16(__m256i(a), __m256i(b)))}, term);
}

// The 16 bits of each number from `kLowest` up.
template <int kLowest>
Words middle(Halves x) {
  return x.low >> kLowest | x.high << (16 - kLowest);
}

// As two gathers, by loads that fill a vector and blends that keep one lane of each. On Zen 4 that is faster.
inline Wholes look_up(Lookup lookup, const Words& indices) {
  const auto* from = reinterpret_cast<const uint8_t*>(&indices);
  asm("" : "+r"(from) : "m"(indices));  // or the compiler takes the vector apart in registers
  const auto one = [&](size_t i) { return _mm256_set1_epi32(int(lookup[load<uint16_t>(from, i)])); };
  const auto two = [&](size_t i) { return _mm256_blend_epi32(one(i), one(i + 1), 0xaa); };
  const auto four = [&](size_t i) { return _mm256_blend_epi32(two(i), two(i + 2), 0xcc); };
  const auto eight = [&](size_t i) { return Vector(_mm256_blend_epi32(four(i), four(i + 8), 0xf0)); };
  return {eight(0), eight(4)};
}

// The lanes of the first eight in the low byte, and those of the others two bytes up.
inline uint32_t bits_of(SignedWords mask) {
  return _mm256_movemask_epi8(_mm256_packs_epi16(__m256i(mask), __m256i{}));
}

inline __m256i pair(const uint8_t* first, const uint8_t* second) {
  return _mm256_set_m128i(load<__m128i>(second), load<__m128i>(first));
}

// Pushes the low halves of the lanes that are full.
inline void spill(Halves& x, SignedWords full, uint8_t*& top) {
  const uint32_t bits = bits_of(full), first = uint8_t(bits), second = bits >> 16;
  const __m256i words =
      _mm256_shuffle_epi8(__m256i(x.low), pair(kShuffles.gather[first], kShuffles.gather[second]));
  store(top, 0, _mm256_castsi256_si128(words));
  store(top + 2 * _mm_popcnt_u64(first), 0, _mm256_extracti128_si256(words, 1));
  top += 2 * _mm_popcnt_u64(bits);
  x = {choose(full, x.high, x.low), x.high & ~as_unsigned(full)};
}

// With a word popped into each lane that has no high half, which `bits` marks.
inline Halves refilled(Halves x, uint32_t bits, const uint8_t*& top) {
  const size_t first = uint8_t(bits), second = bits >> 16;
  top -= 2 * _mm_popcnt_u64(bits);
  const __m256i words = _mm256_shuffle_epi8(pair(top, top + 2 * _mm_popcnt_u64(first)),
                                            pair(kShuffles.spread[first], kShuffles.spread[second]));
  const Words moved = x.low & as_unsigned(x.high == 0);
  return {(x.low ^ moved) | Words(words), x.high | moved};
}

}  // namespace
}  // namespace weightsmith
