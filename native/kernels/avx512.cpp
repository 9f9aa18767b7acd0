#include <immintrin.h>

#define WEIGHTSMITH_VECTOR_BYTES 64
#include "avx512_bytes.hpp"
#include "codebooks.hpp"
#include "crc32c.hpp"
#include "grids.hpp"
#include "registers.hpp"
#include "rounds.hpp"
#include "searches.hpp"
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

  static void narrow(uint8_t, uint8_t* data, V value) {
    store(data, 0, _mm512_cvtepi32_epi8(__m512i(value)));
  }
  static void narrow(uint16_t, uint8_t* data, V value) {
    store(data, 0, _mm512_cvtepi32_epi16(__m512i(value)));
  }
  static void narrow(uint32_t, uint8_t* data, V value) { store(data, 0, value); }

  static V sides(const int16_t* sides) { return V(_mm512_cvtepi16_epi32(half(sides))); }
  static V bins(const uint8_t* symbols, const int16_t* origins) {
    return widen(uint8_t{}, symbols) + sides(origins);
  }
  static V gather(const uint32_t* table, V index) {
    return V(_mm512_i32gather_epi32(__m512i(index), table, 4));
  }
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

// Calls `run` with the RegisterRounds type that suits the block.
template <class Run>
auto with_registers(const Model& model, Lanes lanes, Run run) {
  const auto with_lanes = [&](auto value) {
    using Value = decltype(value);
    if (lanes.count == kWords) return run(RegisterRounds<Value, 1>{});
    if (lanes.count == 2 * kWords) return run(RegisterRounds<Value, 2>{});
    if (lanes.count == 4 * kWords) return run(RegisterRounds<Value, 4>{});
    return run(RegisterRounds<Value, 8>{});
  };
  return with_word(model.bits / 8, with_lanes);
}

bool uses_registers(const Model& model, size_t lanes) {
  const bool is_few = model.kind == ModelKind::kMagnitude && kFirstBin + model.bins <= kFewSymbols;
  return is_few && lanes >= kWords && (lanes & (lanes - 1)) == 0;
}

uint8_t* encode_any(const Model& model, Lookup lookup, Tile<const uint8_t> tile, Lanes lanes, uint8_t* top) {
  if (!uses_registers(model, lanes.count)) return encode<Avx512>(model, lookup, tile, lanes, top);
  return with_registers(model, lanes,
                        [&](auto rounds) { return rounds.encode(model, lookup, tile, lanes, top); });
}

const uint8_t* decode_any(const Model& model, Lookup lookup, Tile<uint8_t> tile, Lanes lanes,
                          const uint8_t* top) {
  if (!uses_registers(model, lanes.count)) return decode<Avx512>(model, lookup, tile, lanes, top);
  return with_registers(model, lanes,
                        [&](auto rounds) { return rounds.decode(model, lookup, tile, lanes, top); });
}

}  // namespace

const Kernels kAvx512 = {
    "avx512", 16, uses_registers, encode_any, decode_any, expand_sides, sum_rows, sum_columns, snap_to_grid,
    read_off_grid, search_scales, search_codebook, kApartKernels<Avx512Bytes, Avx512>, crc32c,
};

}  // namespace weightsmith
