#include <immintrin.h>

#define WEIGHTSMITH_VECTOR_BYTES 64
#include "crc32c.hpp"
#include "rounds.hpp"
#include "sums.hpp"

namespace weightsmith {
namespace {

struct Avx512 {
  using V = Vector;
  static constexpr size_t kWidth = 16;

  static __m256i half(const void* data) { return _mm256_loadu_si256(static_cast<const __m256i*>(data)); }

  static V widen(uint8_t, const uint8_t* data) { return V(_mm512_cvtepu8_epi32(load<__m128i>(data))); }
  static V widen(uint16_t, const uint8_t* data) { return V(_mm512_cvtepu16_epi32(half(data))); }
  static V widen(uint32_t, const uint8_t* data) { return load<V>(data); }

  static void narrow(uint8_t, uint8_t* data, V value) { store(data, 0, _mm512_cvtepi32_epi8(__m512i(value))); }
  static void narrow(uint16_t, uint8_t* data, V value) { store(data, 0, _mm512_cvtepi32_epi16(__m512i(value))); }
  static void narrow(uint32_t, uint8_t* data, V value) { store(data, 0, value); }

  static V sides(const int16_t* sides) { return V(_mm512_cvtepi16_epi32(half(sides))); }
  static V gather(const uint32_t* table, V index) { return V(_mm512_i32gather_epi32(__m512i(index), table, 4)); }
  static V divide(V x, V divisor) { return divide_by_reciprocal(x, divisor); }
  static bool any(V value) { return _mm512_test_epi32_mask(__m512i(value), __m512i(value)) != 0; }

  // Compressing and expanding happen in registers: their forms that touch memory are microcoded on Zen 4.
  static void spill(V& x, V fullness, V limit, uint8_t*& top) {
    const __mmask16 full = _mm512_cmpge_epu32_mask(__m512i(fullness), __m512i(limit));
    store(top, 0, _mm512_cvtepi32_epi16(_mm512_mask_compress_epi32(__m512i(x), full, __m512i(x))));
    top += 2 * _mm_popcnt_u64(_cvtmask16_u32(full));
    x = V(_mm512_mask_srli_epi32(__m512i(x), full, __m512i(x), 16));
  }

  static void refill(V& x, const uint8_t*& top) {
    const __mmask16 low = _mm512_cmplt_epu32_mask(__m512i(x), _mm512_set1_epi32(kStateFloor));
    top -= 2 * _mm_popcnt_u64(_cvtmask16_u32(low));
    const V words = V(_mm512_maskz_expand_epi32(low, _mm512_cvtepu16_epi32(half(top))));
    x = V(_mm512_mask_slli_epi32(__m512i(x), low, __m512i(x), 16)) | words;
  }
};

// A table of up to 64 symbols in registers. A binary search of it, 32 lanes at once, beats a gather.
class RegisterTables {
 public:
  static constexpr size_t kAtOnce = 2;

  explicit RegisterTables(Lookup lookup) {
    // Symbols that the table lacks have the escape's entry. For the search they start where the next does.
    uint16_t starts[kFewSymbols], frequencies[kFewSymbols];
    uint32_t next = kSlots;
    for (size_t symbol = kFewSymbols; symbol-- > 0;) {
      const uint32_t start = lookup.entries[symbol] >> 16;
      next = start || symbol == kEscape ? start : next;
      starts[symbol] = uint16_t(next);
      frequencies[symbol] = uint16_t(lookup.entries[symbol]);
    }
    std::memcpy(entries_, lookup.entries, sizeof entries_);
    std::memcpy(starts_, starts, sizeof starts_);
    std::memcpy(frequencies_, frequencies, sizeof frequencies_);
  }

  Vector entry(Vector, Vector symbol) const {
    const Vector low = Vector(_mm512_permutex2var_epi32(entries_[0], __m512i(symbol), entries_[1]));
    const Vector high = Vector(_mm512_permutex2var_epi32(entries_[2], __m512i(symbol), entries_[3]));
    return as_signed(symbol) < 32 ? low : high;
  }

  void find(const Vector*, const Vector* states, Slot<Vector>* slots) const {
    const Words slot = Words((states[0] & 0xffff) | states[1] << 16) & (kSlots - 1);
    Words probe = Words{} + kFewSymbols / 2;
    WEIGHTSMITH_UNROLL
    for (uint16_t step = kFewSymbols / 4; step > 0; step /= 2) {
      probe = pick(starts_, probe) <= slot ? probe + step : probe - step;
    }
    const Words symbol = pick(starts_, probe) <= slot ? probe : probe - 1;
    const Slot<Vector> both{Vector(symbol), Vector(pick(frequencies_, symbol)), Vector(slot - pick(starts_, symbol))};
    slots[0] = {both.symbol & 0xffff, both.frequency & 0xffff, both.offset & 0xffff};
    slots[1] = {both.symbol >> 16, both.frequency >> 16, both.offset >> 16};
  }

 private:
  using Words = uint16_t __attribute__((vector_size(64)));

  static Words pick(const __m512i* table, Words index) {
    return Words(_mm512_permutex2var_epi16(table[0], __m512i(index), table[1]));
  }

  __m512i entries_[4], starts_[2], frequencies_[2];
};

constexpr size_t kLanesForFew = 128;
using FewRounds = Rounds<Avx512, Magnitude<Vector>, RegisterTables, kLanesForFew / Avx512::kWidth>;

uint8_t* encode_any(const Model& model, Lookup lookup, Tile<const uint8_t> tile, Lanes lanes, uint8_t* top) {
  return (lookup.few ? FewRounds::encode : encode<Avx512>)(model, lookup, tile, lanes, top);
}

const uint8_t* decode_any(const Model& model, Lookup lookup, Tile<uint8_t> tile, Lanes lanes, const uint8_t* top) {
  return (lookup.few ? FewRounds::decode : decode<Avx512>)(model, lookup, tile, lanes, top);
}

}  // namespace

const Kernels kAvx512 = {
    "avx512", 16, kLanesForFew, encode_any, decode_any, expand_sides, sum_rows, sum_columns, crc32c,
};

}  // namespace weightsmith
