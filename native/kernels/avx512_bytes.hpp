// What byte_rounds.hpp needs of AVX-512.
#pragma once

#include <immintrin.h>

#include "byte_rounds.hpp"

namespace weightsmith {
namespace {

struct Avx512Bytes {
  using V = Words;

  // The slots fit in registers, and need no search.
  class Finder {
   public:
    explicit Finder(const ByteTable& table)
        : symbols_(load<Slots>(table.slot_symbols)),
          frequencies_(load<Slots>(table.slot_frequencies)),
          offsets_(load<Slots>(table.slot_offsets)) {}

    Found at(Bytes slot) const { return {symbols_.at(slot), frequencies_.at(slot), offsets_.at(slot)}; }

   private:
    struct Slots {
      Bytes at(Bytes slot) const {
        const auto among = [&](size_t i) {
          return Bytes(_mm512_permutex2var_epi8(parts[i], __m512i(slot), parts[i + 1]));
        };
        return SignedBytes(slot) < 0 ? among(2) : among(0);
      }

      __m512i parts[4];
    } symbols_, frequencies_, offsets_;
  };

  static void narrow(uint8_t, uint8_t* data, V value) {
    store(data, 0, _mm512_cvtepi16_epi8(__m512i(value)));
  }
  static V sides(const int16_t* sides) { return load<V>(reinterpret_cast<const uint8_t*>(sides)); }
  static V bins(const uint8_t* symbols, const int16_t* origins) {
    return V(_mm512_cvtepu8_epi16(load<__m256i>(symbols))) + sides(origins);
  }

  static Bytes repeated(const uint8_t* table) { return Bytes(_mm512_broadcast_i32x4(load<__m128i>(table))); }
  static Bytes pick(Bytes table, Bytes index) {
    return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
  }

  // Half of the lanes each, as words, in the order that packing undoes.
  static __m512i firsts(Pair x) { return _mm512_unpacklo_epi8(__m512i(x.low), __m512i(x.high)); }
  static __m512i seconds(Pair x) { return _mm512_unpackhi_epi8(__m512i(x.low), __m512i(x.high)); }

  static Bytes high_product(Pair a, Pair b) {
    return Bytes(_mm512_packus_epi16(_mm512_mulhi_epu16(firsts(a), firsts(b)),
                                     _mm512_mulhi_epu16(seconds(a), seconds(b))));
  }

  static Bytes low_product(Bytes a, Bytes b) {
    return Bytes((Words(a) * Words(b) & 0xff) | (Words(a) >> 8) * (Words(b) & 0xff00));
  }

  static Pair product_plus(Bytes high, Bytes frequency, Bytes offset) {
    constexpr uint8_t kSplit[] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    const Pair terms{high, offset}, factors{frequency, Bytes{} + 1};
    const Bytes first = pick(Bytes(_mm512_maddubs_epi16(firsts(terms), firsts(factors))), repeated(kSplit));
    const Bytes second =
        pick(Bytes(_mm512_maddubs_epi16(seconds(terms), seconds(factors))), repeated(kSplit));
    return {Bytes(_mm512_unpacklo_epi64(__m512i(first), __m512i(second))),
            Bytes(_mm512_unpackhi_epi64(__m512i(first), __m512i(second)))};
  }

  // Compressing and expanding happen in registers: their forms that touch memory are microcoded on Zen 4.
  static Pair spilled(Pair x, Bytes frequency, uint8_t*& top) {
    const __m512i low = __m512i(x.low), high = __m512i(x.high);
    const __mmask64 full = _mm512_cmpge_epu8_mask(high, __m512i(frequency));
    store(top, 0, _mm512_mask_compress_epi8(low, full, low));
    top += _mm_popcnt_u64(_cvtmask64_u64(full));
    return {Bytes(_mm512_mask_mov_epi8(low, full, high)), Bytes(_mm512_mask_mov_epi8(high, full, __m512i{}))};
  }

  static Pair refilled(Pair x, const uint8_t*& top) {
    const __m512i low = __m512i(x.low), high = __m512i(x.high);
    const __mmask64 wanting = _mm512_testn_epi8_mask(high, high);
    top -= _mm_popcnt_u64(_cvtmask64_u64(wanting));
    __m512i bytes = load<__m512i>(top);
    asm("" : "+v"(bytes));  // or the compiler folds the load in
    return {Bytes(_mm512_mask_expand_epi8(low, wanting, bytes)),
            Bytes(_mm512_mask_mov_epi8(high, wanting, low))};
  }

  static uint64_t zeros_among_64(const uint8_t* bytes) {
    return _mm512_cmpeq_epi8_mask(load<__m512i>(bytes), __m512i{});
  }

  static uint64_t lowest_bit(uint64_t bits) { return _tzcnt_u64(bits); }
};

}  // namespace
}  // namespace weightsmith
